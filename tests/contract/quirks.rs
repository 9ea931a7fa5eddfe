//! Faults of drivers that few machines have. A false loader lends them to a CPU driver.

use memdom::{
    Arg, Domain, Kernel, Kind, Route, Source, Strided,
    testing::{Sandbox, Tuning},
};

use crate::{cases::*, child, drivers, kernel, queues, support};

pub const CHILDREN: &[child::Program] = &[
    ("MESA", copy_square_rects),
    ("ROCM", use_coarse_svm_at_an_offset),
    ("INTEL_INTEGRATED", shift_and_launch),
    ("INTEL_CARD", move_shared_usm),
    ("NVIDIA", |name| queues::a_hint_ends_after_the_work_before_it(&disguised(name)?)),
    ("wide-fill", fill_by_kernel),
    ("indirect-usm", launch_with_indirect_usm),
];

pub fn cases() -> Vec<Trial> {
    cases_in(Kind::OpenCl, "mesa_copies_square_rects", "MESA")
        .chain(cases_in(Kind::SvmCoarse, "rocm_needs_no_svm_map", "ROCM"))
        .chain(cases_in(Kind::SvmCoarse, "an_integrated_gpu_shifts_and_pins", "INTEL_INTEGRATED"))
        .chain(cases_in(Kind::UsmShared, "shared_usm_on_a_card_is_no_host_pointer", "INTEL_CARD"))
        .chain(cases_in(Kind::OpenCl, "an_idle_migration_is_no_fence", "NVIDIA"))
        .chain(cases!(first_cpu_with_helpers() => an_integrated_gpu_gets_wide_launches))
        .chain(cases!(first_cpu(Kind::UsmDevice) => a_card_is_allowed_no_whole_usm_kind))
        .collect()
}

/// The first CPU device that has `kind`, if the false loader can be built.
fn first_cpu(kind: Kind) -> Vec<Domain> {
    let mut domains = those(|domain| {
        domain.kind() == kind && !domain.report().capabilities.gpu && !is_simulated(domain)
    });
    domains.truncate(usize::from(drivers::has_compiler()));
    domains
}

/// Mesa's llvmpipe cannot run long loops, so it gets no helper kernels.
pub fn first_cpu_with_helpers() -> Vec<Domain> {
    let mut domains = first_cpu(Kind::OpenCl);
    domains.retain(|domain| !domain.report().device.contains("llvmpipe"));
    domains
}

fn cases_in(kind: Kind, name: &str, driver: &'static str) -> impl Iterator<Item = Trial> {
    let body = move |domain: &Domain| behind_loader(driver, driver, domain).map(drop);
    each(&format!("quirks::{name}"), &first_cpu(kind), body).into_iter()
}

/// Runs a child program behind the false loader, which behaves as `driver`, and gives its output.
pub fn behind_loader(driver: &str, program: &str, domain: &Domain) -> Outcome<String> {
    let folder = tempfile::tempdir()?;
    let loader = folder.path().join("loader.so");
    let options = [&*format!("-D{driver}"), "-Wl,--no-as-needed", "-l:libOpenCL.so.1", "-ldl"];
    drivers::compile(include_str!("quirky_loader.c"), &loader, &options)?;
    child::output(child::command(program, domain)?.env("OPENCL_DYLIB_PATH", loader))
}

/// Opens a domain, and requires that the false loader is in front of it.
fn disguised(name: &str) -> Outcome<Domain> {
    let domain = Domain::open(name)?;
    assert!(domain.report().capabilities.gpu);
    Ok(domain)
}

fn copy_square_rects(name: &str) -> Outcome {
    let domain = disguised(name)?;
    assert!(!domain.report().capabilities.maps_in_place);
    for (side, width) in [(2, 1), (16, 5), (48, 47)] {
        let (data, at, extent) =
            (noise(side * side, 1), Strided::packed([side, side, 1]), [width, side, 1]);
        let mut expected = data.clone();
        expected.chunks_mut(side).for_each(|row| row[width..].fill(0));
        for (dst, src) in
            [(&domain, &domain), (&domain, &Domain::host()), (&Domain::host(), &domain)]
        {
            let mut handle = dst.create(data.len())?;
            handle.copy_rect_from(at, (&src.create_from(&data)?, at), extent)?;
            assert_holds(&handle, &expected);
        }
    }
    exercise(&domain)?;
    launch_on_pinned(&domain)
}

fn use_coarse_svm_at_an_offset(name: &str) -> Outcome {
    let domain = disguised(name)?;
    let mut model = noise(KIB, 1);
    let mut handle = domain.create_from(&model)?;
    handle.map_mut(100..200)?.fill(7);
    model[100..200].fill(7);
    assert_same(&handle.map(50..)?, &model[50..]);
    exercise(&domain)
}

fn shift_and_launch(name: &str) -> Outcome {
    let domain = disguised(name)?;
    let (queue, mut model) = (domain.queue()?, noise(60 * KIB, 1));
    let mut handle = domain.create_from(&model)?;
    for by in 1..9 {
        handle.copy_within(..50 * KIB, by)?;
        queue.copy_within(&mut handle, by..50 * KIB, 0)?;
        model.copy_within(..50 * KIB, by);
        model.copy_within(by..50 * KIB, 0);
        assert_holds(&handle, &model);
    }
    launch_on_pinned(&domain)
}

const FILL_LEN: usize = 4 * MIB;

/// On a CPU, each item of a fill stores some 4 KiB. A GPU needs far more items than that gives.
fn an_integrated_gpu_gets_wide_launches(domain: &Domain) -> Outcome {
    let output = behind_loader("INTEL_INTEGRATED", "wide-fill", domain)?;
    let launches = output.lines().filter_map(|line| line.strip_prefix("items: ")?.parse().ok());
    assert!(launches.max() >= Some(FILL_LEN / 256), "{output}");
    Ok(())
}

fn fill_by_kernel(name: &str) -> Outcome {
    let by_kernel = |it: &mut Tuning| (it.map_from, it.kernel_from) = (usize::MAX, FILL_LEN);
    let domain = Sandbox::new(&disguised(name)?).tune(by_kernel).open();
    let mut handle = domain.create(FILL_LEN)?;
    handle.fill(.., b"abc")?;
    assert_holds(&handle, &repeated(b"abc", FILL_LEN));
    Ok(())
}

fn a_card_is_allowed_no_whole_usm_kind(domain: &Domain) -> Outcome {
    behind_loader("INTEL_CARD", "indirect-usm", domain).map(drop)
}

fn launch_with_indirect_usm(name: &str) -> Outcome {
    let domain = disguised(name)?;
    let source = Source::new().opencl("kernel void set(ulong at) { *(global uchar *)at = 7; }");
    let (kernel, mut handle) = (Kernel::build(&domain, &source, "set")?, domain.create(1)?);
    let address: u64 = match &handle {
        #[cfg(feature = "usm")]
        memdom::MemoryHandle::Usm(view) => Ok(view.native()?.pointer() as u64),
        _ => Err("the handle is not USM"),
    }?;
    let arguments = [Arg::write(&mut handle).indirect(), Arg::value(address)];
    // SAFETY: the one item writes the handle's one byte.
    unsafe { domain.queue()?.launch(&kernel, 1, arguments) }?;
    assert_holds(&handle, &[7]);
    Ok(())
}

fn launch_on_pinned(domain: &Domain) -> Outcome {
    let pinned = domain.with_kind(Kind::OpenClPinned)?;
    let mut handle = pinned.create_from(&[4; 192])?;
    kernel::increment(&pinned.queue()?, &mut handle)?.wait()?;
    assert_holds(&handle, &[5; 192]);
    Ok(())
}

fn move_shared_usm(name: &str) -> Outcome {
    let shared = disguised(name)?;
    // The direct route is the one that gives the memory's address to `pread`.
    assert_ne!(shared.route_from(&Domain::host(), MIB), Route::Direct);
    for len in [100, 2 * MIB] {
        let (data, mut handle) = (noise(len, 1), shared.create(len)?);
        handle.load(0, &support::file_of(&data)?, ..)?;
        for other in siblings(&shared) {
            assert_holds(&handle.to_domain(&other)?.to_domain(&shared)?, &data);
        }
    }
    launch_on_pinned(&shared)
}
