//! Keeping the program's signal handlers while a driver starts.
//!
//! The LLVM inside many drivers takes over fifteen signals when the driver lists its devices, opens
//! one or first builds a program. Its handlers end the process.

/// Runs driver calls that may install signal handlers, and then puts the program's back.
pub(crate) fn preserved<T>(calls: impl FnOnce() -> T) -> T {
    #[cfg(unix)]
    let _guard = unix::Guard::new();
    calls()
}

#[cfg(unix)]
mod unix {
    use std::{mem, ptr};

    use libc::{SIG_DFL, SIG_IGN, c_int, sigaction};

    use crate::{backends::library_of, base::Mutex};

    /// Guards that overlap share one record. Otherwise the later one would save a driver's handlers.
    static SAVED: Mutex<Saved> = Mutex::new(Saved { guards: 0, actions: Vec::new() });

    struct Saved {
        guards: usize,
        actions: Vec<(c_int, sigaction)>,
    }

    pub(super) struct Guard(());

    impl Guard {
        pub(super) fn new() -> Self {
            let mut saved = SAVED.lock();
            if saved.guards == 0 {
                saved.actions = (1..32).map(|signal| (signal, action_of(signal))).collect();
            }
            saved.guards += 1;
            Self(())
        }
    }

    impl Drop for Guard {
        fn drop(&mut self) {
            let mut saved = SAVED.lock();
            saved.guards -= 1;
            // Another thread of the program may have installed a handler meanwhile. Such a handler
            // lies beside this code, or in a library that had handlers before, such as Python's.
            let handlers = saved.actions.iter().map(|(_, action)| action.sa_sigaction);
            let own_code = action_of as *const () as usize;
            let program: Vec<_> = handlers.chain([own_code]).map(library_of).collect();
            for (signal, before) in &mut saved.actions {
                let now = action_of(*signal);
                let by_driver = ![SIG_DFL, SIG_IGN, before.sa_sigaction]
                    .contains(&now.sa_sigaction)
                    && !program.contains(&library_of(now.sa_sigaction));
                if by_driver && !driver_needs(*signal, before, &now) {
                    // SAFETY: the action is one that the system gave for this signal.
                    unsafe { sigaction(*signal, before, ptr::null_mut()) };
                } else {
                    *before = now;
                }
            }
        }
    }

    /// Whether the driver's handler resumes work that would otherwise crash.
    fn driver_needs(signal: c_int, before: &sigaction, drivers: &sigaction) -> bool {
        // A handler that runs only once, as LLVM's do, can only report a crash.
        drivers.sa_flags & libc::SA_RESETHAND == 0
            && match signal {
                // PoCL steps over a kernel's division by zero. It does not pass other faults on
                // reliably, so a program that handles the signal keeps it.
                libc::SIGFPE => [SIG_DFL, SIG_IGN].contains(&before.sa_sigaction),
                // Intel's cards migrate shared USM on a fault, and pass other faults on. Every
                // Rust program has a handler here, for stack overflows.
                libc::SIGSEGV => true,
                _ => false,
            }
    }

    fn action_of(signal: c_int) -> sigaction {
        // SAFETY: zeros are a valid `sigaction`, and a null new action changes nothing.
        unsafe {
            let mut action = mem::zeroed();
            sigaction(signal, ptr::null(), &raw mut action);
            action
        }
    }
}
