//! memdom against the real other side: cudarc, opencl3, NumPy and MPICH.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "dlpack")]
mod dlpack;
mod host;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "opencl")]
mod opencl;
#[cfg(feature = "cuda")]
mod peers;
#[path = "../support/mod.rs"]
mod support;

use std::process::ExitCode;

use libtest_mimic::Trial;

fn main() -> ExitCode {
    #[cfg(feature = "mpi")]
    if let Some(code) = mpi::run_as_rank() {
        return code;
    }
    let mut trials = host::trials();
    #[cfg(feature = "cuda")]
    trials.extend(cuda::trials().into_iter().chain(peers::trials()));
    #[cfg(feature = "opencl")]
    trials.extend(opencl::trials());
    #[cfg(feature = "mpi")]
    trials.extend(mpi::trials());
    #[cfg(feature = "dlpack")]
    trials.extend(dlpack::trials());
    let features = [("dlpack", cfg!(feature = "dlpack")), ("mpi", cfg!(feature = "mpi"))];
    let off = features.iter().filter(|(_, on)| !on);
    trials.extend(off.map(|(feature, _)| support::skipped(feature, "the feature is off")));
    support::run(trials)
}

/// A case whose other side is not installed: skipped, but a failure where `CI` is set.
#[allow(dead_code, reason = "only some features need other programs")]
fn missing(name: &str, reason: &'static str) -> Trial {
    match std::env::var_os("CI") {
        Some(_) => support::case(name, move || Err(reason.into())),
        None => support::skipped(name, reason),
    }
}

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// Memory goes back to its owner when the work on it has ended, which another thread sees.
fn eventually(condition: impl Fn() -> bool) -> bool {
    (0..10_000).any(|_| {
        condition() || {
            std::thread::sleep(std::time::Duration::from_millis(1));
            false
        }
    })
}
