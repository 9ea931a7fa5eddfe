//! The program's signal handlers stay as they were, whatever its drivers install.

use std::{
    mem, ptr,
    sync::atomic::{AtomicBool, Ordering},
};

use libc::c_int;
use memdom::{Arg, Domain, Grid, Kernel, Kind, Source};

use crate::{cases::*, child, drivers, kernel, quirks};

pub const CHILDREN: &[child::Program] = &[
    ("handlers", keep_handlers),
    ("handlers-meanwhile", keep_a_new_handler),
    ("divide", divide_by_zero),
];

pub fn cases() -> Vec<Trial> {
    let opencl = those(|domain| domain.kind() == Kind::OpenCl && !is_simulated(domain));
    let first = opencl.iter().take(usize::from(drivers::has_compiler())).cloned().collect();
    let mut trials = cases!(devices() => handlers_stay);
    trials.extend(cases!(first => a_handler_installed_meanwhile_stays));
    trials.extend(cases!(opencl => a_kernel_may_divide_by_zero));
    trials
}

static SIGNALLED: AtomicBool = AtomicBool::new(false);

extern "C" fn note(_: c_int) {
    SIGNALLED.store(true, Ordering::SeqCst);
}

extern "C" fn install_another(_: c_int) {
    install(libc::SIGALRM, note);
}

fn install(signal: c_int, handler: extern "C" fn(c_int)) {
    // SAFETY: the handlers here make only calls that are safe in one.
    unsafe { libc::signal(signal, handler as usize) };
}

fn handlers() -> Vec<(c_int, usize)> {
    // SAFETY: zeros are a valid `sigaction`, and a null new action changes nothing.
    let handler_of = |signal| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action);
        (signal, action.sa_sigaction)
    };
    (1..32).map(handler_of).collect()
}

fn assert_handled(signal: c_int) {
    // SAFETY: the signal's handler only sets a flag.
    unsafe { libc::raise(signal) };
    assert!(SIGNALLED.swap(false, Ordering::SeqCst));
}

fn handlers_stay(domain: &Domain) -> Outcome {
    child::run("handlers", domain)
}

fn keep_handlers(name: &str) -> Outcome {
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGUSR1, libc::SIGFPE] {
        install(signal, note);
    }
    let before = handlers();
    Domain::all();
    assert_eq!(handlers(), before, "after listing");
    let domain = Domain::open(name)?;
    let mut handle = domain.create(2 * MIB)?;
    assert_eq!(handlers(), before, "after opening");
    if builds_kernels(&domain) {
        kernel::increment(&domain.queue()?, &mut domain.create(64)?)?.wait()?;
        assert_eq!(handlers(), before, "after a user's kernel");
    }
    handle.fill(..scaled(&domain, 2 * MIB), &[1, 2, 3])?;
    assert_eq!(handlers(), before, "after a helper kernel");
    assert_handled(libc::SIGTERM);
    Ok(())
}

fn a_handler_installed_meanwhile_stays(domain: &Domain) -> Outcome {
    quirks::behind_loader("SIGNALS", "handlers-meanwhile", domain).map(drop)
}

/// The false loader raises `SIGWINCH` while it lists the platforms.
fn keep_a_new_handler(name: &str) -> Outcome {
    install(libc::SIGWINCH, install_another);
    install(libc::SIGTERM, note);
    // Under `nohup`, the process starts with this signal ignored.
    let hang_up = || handlers().into_iter().find(|&(signal, _)| signal == libc::SIGHUP);
    let before = hang_up();
    let domain = Domain::open(name)?;
    kernel::increment(&domain.queue()?, &mut domain.create(64)?)?.wait()?;
    assert_handled(libc::SIGALRM);
    assert_handled(libc::SIGTERM);
    assert_eq!(hang_up(), before);
    Ok(())
}

fn a_kernel_may_divide_by_zero(domain: &Domain) -> Outcome {
    child::run("divide", domain)
}

fn divide_by_zero(name: &str) -> Outcome {
    // Another driver that starts later must not take the signal from this one.
    let domain = Domain::open(name)?;
    for other in devices() {
        other.create(1)?;
    }
    let source = "kernel void divide(global int *at) { at[0] = at[1] / at[2]; at[1] = 9; }";
    let kernel = Kernel::build(&domain, &Source::new().opencl(source), "divide")?;
    let mut handle = domain.create_from(bytemuck::cast_slice(&[0, 7, 0]))?;
    // SAFETY: the one item touches only these three numbers.
    unsafe { domain.queue()?.launch(&kernel, Grid::grouped([1], [1]), [Arg::write(&mut handle)]) }?
        .wait()?;
    assert_same(&handle.to_vec()?[4..8], &9i32.to_ne_bytes());
    Ok(())
}
