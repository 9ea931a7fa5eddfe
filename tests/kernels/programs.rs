//! Builds, binaries, queries and preferences.
#![expect(clippy::undocumented_unsafe_blocks, reason = "each grid lies within its arguments")]

use libtest_mimic::Trial;
use memdom::{Arg, Buffer, Domain, Error, Grid, Kernel, Kind, Program, Source};

use crate::{
    sources::*,
    support::{Outcome, case},
};

pub fn cases() -> Vec<Vec<Trial>> {
    vec![
        in_kinds("build_errors", DEVICES, build_errors),
        in_kinds("options_and_cache", DEVICES, options_and_cache),
        in_kinds("binaries", DEVICES, binaries),
        in_kinds("queries", DEVICES_AND_HOST, queries),
        in_kinds("required_group", DEVICES, required_group),
        in_kinds("ptx_errors", &[Kind::Cuda], ptx_errors),
        vec![case("preferences", preferences), case("closures_have_no_binary", no_binary)],
    ]
}

fn on_devices(text: &str) -> Source {
    Source::new().opencl(text).cuda(text)
}

fn build_errors(domain: &Domain) -> Outcome {
    let broken =
        on_devices(&format!("{TEXT} KERNEL broken(GLOBAL uint *x) {{ *x = no_such_name; }}"));
    let error = Program::build(domain, &broken).expect_err("the name is undeclared");
    assert!(matches!(&error, Error::Build { log, .. } if log.contains("no_such_name")), "{error}");
    assert_eq!(error.site().domain, domain.to_string());

    let lacking = Program::build(domain, &Source::new().host("only", |_| Ok(())));
    assert!(matches!(lacking, Err(Error::Unsupported { .. })), "{lacking:?}");
    assert_invalid(Program::build(domain, &on_devices("a\0b")), &["NUL"]);
    assert_invalid(
        Program::build(domain, &source().opencl_option("\0").cuda_option("\0")),
        &["NUL"],
    );
    assert_invalid(kernel(domain, "blend\0\n"), &[r#""blend\0\n""#, r#""advance""#]);
    Ok(())
}

fn options_and_cache(domain: &Domain) -> Outcome {
    let text = format!("{TEXT} KERNEL answer(GLOBAL uint *x) {{ *x = ANSWER; }}");
    let with = |option| on_devices(&text).opencl_option(option).cuda_option(option);
    let programs = std::thread::scope(|scope| {
        let threads = ["-DANSWER=1", "-DANSWER=2", "-DANSWER=1", "-DANSWER=1"]
            .map(|option| scope.spawn(move || Program::build(domain, &with(option))));
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no panic"))
            .collect::<Result<Vec<_>, _>>()
    })?;
    assert!(programs[0] == programs[2] && programs[0] == programs[3] && programs[0] != programs[1]);
    for (program, expected) in programs.iter().zip([1, 2]) {
        let mut out = Buffer::<u32>::new(domain, 1)?;
        unsafe { domain.queue()?.launch(&program.kernel("answer")?, 1, [Arg::write(&mut out)]) }?;
        assert_eq!(out.to_vec()?, [expected]);
    }
    Ok(())
}

fn binaries(domain: &Domain) -> Outcome {
    let built = Program::build(domain, &source())?;
    let binary = built.binary()?;
    let loaded = unsafe { Program::from_binary(domain, &binary) }?;
    assert_eq!(loaded.kernel_names(), built.kernel_names());

    let (advance, queue) = (loaded.kernel("advance")?, domain.queue()?);
    let mut state = Buffer::from_slice(domain, &[2u32; 8])?;
    let wrong = [Arg::write(&mut state), Arg::value(1u64)];
    assert_invalid(unsafe { queue.launch(&advance, 8, wrong) }, &["argument 1"]);
    unsafe { queue.launch(&advance, 8, [Arg::write(&mut state), Arg::value(1u32)]) }?;
    // Nothing else keeps a loaded program, so this releases it with its kernel in flight.
    drop((advance, loaded));
    assert_eq!(state.to_vec()?, [7; 8]);

    let mut flipped = binary.clone();
    flipped[binary.len() / 2] ^= 1;
    for damaged in [&flipped[..], &binary[..binary.len() - 1], &binary[..20], &[], b"\x7fELF"] {
        assert_invalid(unsafe { Program::from_binary(domain, damaged) }, &["from_binary"]);
    }
    let other_api = if is_cuda(domain) { Kind::OpenCl } else { Kind::Cuda };
    for other in Domain::all().iter().filter(|other| other.kind() == other_api) {
        assert_invalid(unsafe { Program::from_binary(other, &binary) }, &["the binary is for"]);
    }
    Ok(())
}

fn no_binary() -> Outcome {
    let program = Program::build(&Domain::host(), &source())?;
    assert!(matches!(program.binary(), Err(Error::Unsupported { .. })));
    let loaded = unsafe { Program::from_binary(&Domain::host(), &[]) };
    assert!(matches!(loaded, Err(Error::Unsupported { .. })));
    Ok(())
}

fn queries(domain: &Domain) -> Outcome {
    let program = Program::build(domain, &source())?;
    let blend = program.kernel("blend")?;
    assert_eq!((blend.name(), blend.program(), blend.domain()), ("blend", &program, domain));
    assert!(program.kernel_names().starts_with(&["advance", "blend"]));
    assert_eq!(blend.required_group(), None);
    assert!((1..=blend.largest_group()).contains(&blend.preferred_multiple()));
    assert!(blend.local_memory() < 1024);
    if domain.kind() == Kind::Host {
        return Ok(());
    }
    // PoCL 5 leaves a kernel's own local arrays out of this figure.
    let local = program.kernel("rotate_tile")?.local_memory();
    assert!(local >= 1024 || (local == 0 && domain.report().driver.contains("PoCL")));
    if is_cuda(domain) {
        let spills = r#"extern "C" __global__ void __launch_bounds__(64) spill(int *x) {
            volatile int own[500];
            for (int i = 0; i < 500; i++) own[i] = x[i];
            *x = own[*x];
        }"#;
        let spill = Kernel::build(domain, &Source::new().cuda(spills), "spill")?;
        assert_eq!((spill.largest_group(), spill.preferred_multiple()), (64, 32));
        assert!(spill.private_memory() >= 2000);
    }
    Ok(())
}

/// On CUDA, this is also the case of PTX, and of its binary.
fn required_group(domain: &Domain) -> Outcome {
    let built = Program::build(domain, &Source::new().opencl(TEXT).ptx(GROUP_WIDTH_PTX))?;
    let (loaded, queue) =
        (unsafe { Program::from_binary(domain, &built.binary()?) }?, domain.queue()?);
    for program in [built, loaded] {
        let (kernel, mut out) = (program.kernel("group_width")?, Buffer::<u32>::new(domain, 32)?);
        assert_eq!(kernel.required_group(), Some([4, 2, 1]));
        unsafe { queue.launch(&kernel, [8, 4], [Arg::write(&mut out)]) }?;
        assert_eq!(out.to_vec()?, [4; 32]);
        for (grid, why) in [(Grid::grouped([8, 4], [8, 1]), "requires"), (8.into(), "divide")] {
            assert_invalid(unsafe { queue.launch(&kernel, grid, [Arg::write(&mut out)]) }, &[why]);
        }
    }
    Ok(())
}

fn ptx_errors(domain: &Domain) -> Outcome {
    let broken = Source::new().ptx(GROUP_WIDTH_PTX.replace("ret;", "no_such_instruction;"));
    let error = Program::build(domain, &broken).expect_err("the instruction is unknown");
    assert!(matches!(&error, Error::Build { log, .. } if log.contains("no_such_inst")), "{error}");
    let garbage = Program::build(domain, &Source::new().ptx("not PTX"));
    assert!(matches!(garbage, Err(Error::Build { .. })), "{garbage:?}");
    assert_invalid(Program::build(domain, &Source::new().ptx("\x7fELF\x02\x01")), &["binary"]);
    Ok(())
}

fn preferences() -> Outcome {
    let mut domains = Domain::all();
    domains.retain(|domain| DEVICES_AND_HOST.contains(&domain.kind()));
    domains.reverse();
    let first = Kernel::first_of(&domains, &source(), "blend")?;
    assert_eq!((first.kernel.domain(), first.passed_over.len()), (&domains[0], 0));

    let only_host = Source::new().opencl("#error no OpenCL").host("idle", |_| Ok(()));
    let last = Kernel::first_of(&domains, &only_host, "idle")?;
    assert_eq!(last.kernel.domain(), &Domain::host());
    assert!(last.passed_over.iter().map(|(domain, _)| domain).eq(&domains[..domains.len() - 1]));
    for (domain, why) in &last.passed_over {
        let expected = if is_cuda(domain) { "no CUDA C or PTX" } else { "no OpenCL" };
        assert!(why.to_string().contains(expected), "{why}");
    }

    let none = Kernel::first_of(&domains, &Source::new(), "idle").expect_err("it has no form");
    assert!(matches!(none, Error::Unavailable { .. }), "{none}");
    assert_eq!(none.to_string().matches("the source has no").count(), domains.len());
    assert_invalid(Kernel::first_of(&[], &source(), "blend"), &["empty"]);
    Ok(())
}
