//! Giving a driver the descriptor of shared memory.

use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};

use rustix::process::{Resource, getrlimit};

use crate::{Error, Result, base::Mutex};

/// Gives `import` a duplicate of the descriptor, which the driver owns if `import` succeeds.
///
/// Specifications leave a refused descriptor with the caller, but some drivers close it, and
/// none says whether it did. The file cannot tell either, since all of NVIDIA's descriptors are
/// of one file. So the duplicate gets a number that no other thread is given meanwhile.
pub(super) fn hand_over<T>(
    descriptor: &OwnedFd,
    import: impl FnOnce(RawFd) -> Result<T>,
) -> Result<T> {
    // Imports take turns, so that one does not get the number that another's driver has closed.
    static TURNS: Mutex<u64> = Mutex::new(0);
    let file_of = |raw| {
        // SAFETY: a `stat` is plain numbers, and `fstat` takes any number, open or not.
        unsafe {
            let mut stat: libc::stat = std::mem::zeroed();
            (libc::fstat(raw, &raw mut stat) == 0).then_some((stat.st_dev, stat.st_ino))
        }
    };
    let mut turn = TURNS.lock();
    *turn += 1;
    let raw = rustix::io::fcntl_dupfd_cloexec(descriptor, distant_number(*turn))
        .map_err(|errno| Error::io(errno.into()))?
        .into_raw_fd();
    import(raw).inspect_err(|_| {
        // The files are compared for a process so full that even this number is given out.
        if file_of(raw) == file_of(descriptor.as_raw_fd()) {
            // SAFETY: the duplicate is still open, and the driver has not taken it.
            unsafe { rustix::io::close(raw) };
        }
    })
}

/// A descriptor number far above those in use, since the system gives out the lowest free one.
/// It changes with each turn, so that a driver that closes one late finds it unused.
fn distant_number(turn: u64) -> RawFd {
    // The system's table grows to the highest number, so a huge limit is not followed.
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(8192);
    RawFd::try_from(limit / 2 + turn % (limit / 8).max(1)).expect("it is below 8192")
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    fn is_open(raw: i32) -> bool {
        // SAFETY: it takes any number, and changes nothing.
        unsafe { libc::fcntl(raw, libc::F_GETFD) != -1 }
    }

    #[test]
    fn a_refused_descriptor_is_closed_and_no_other() {
        let open = || File::open("/dev/null").unwrap();
        let descriptor = open().into();
        for closes in 0..3 {
            let (mut given, mut others) = (-1, Vec::new());
            let refused = hand_over(&descriptor, |raw| -> Result<()> {
                given = raw;
                for _ in 0..closes {
                    // SAFETY: it does what a driver does, to a number that nothing else has.
                    unsafe { libc::close(raw) };
                    others.push(open());
                }
                Err(Error::unsupported("refused"))
            });
            assert!(refused.is_err() && !is_open(given), "after {closes} closes");
            assert!(others.iter().all(|it| is_open(it.as_raw_fd())), "after {closes} closes");
        }
    }
}
