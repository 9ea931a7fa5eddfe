//! Calls into the ICD loader, the objects that they make, and their error codes.
//!
//! The macros use cl3's function table, because its wrappers make an event for every command. Each
//! needs an `unsafe` block. They take a core function, or one of an extension as `ext.function(..)`.

use std::ffi::c_void;

use cl3::{OpenClRuntime, error_codes as codes, types::cl_int};

use crate::{DriverCode, Error, Result};

/// Makes one call, whose arguments must be valid. `None` means that the function is missing.
pub(super) unsafe fn call<T>(mut call: impl FnMut(&OpenClRuntime) -> Option<T>) -> Option<T> {
    let loader = cl3::load_library().as_ref().ok()?;
    // SAFETY: the closure only makes an OpenCL call.
    unsafe { super::confine::call(|| call(loader)) }
}

/// Gives the function's name, and its result if it exists.
macro_rules! invoke {
    ($function:ident $arguments:tt) => {
        (stringify!($function), $crate::backends::opencl::library::call(|cl| cl.$function $arguments))
    };
    ($extension:ident.$function:ident $arguments:tt) => {
        (stringify!($function), $extension.$function.map(|function| function $arguments))
    };
}

/// Calls a function that returns a status.
macro_rules! cl {
    ($($name:ident).+($($argument:expr),* $(,)?)) => {{
        use $crate::backends::opencl::library::{check, invoke};
        check(invoke!($($name).+($($argument),*)))
    }};
}

/// Calls a function that returns a pointer, and writes its status to a last argument.
macro_rules! cl_create {
    ($($name:ident).+($($argument:expr),* $(,)?)) => {{
        use $crate::backends::opencl::library::{check, invoke};
        let mut status = 0;
        let (call, made) = invoke!($($name).+($($argument,)* &raw mut status));
        check((call, made.map(|_| status))).map(|()| made.unwrap_or(std::ptr::null_mut()))
    }};
}

/// Enqueues a command. It adds the queue, the wait list and the event of an `Enqueue`.
macro_rules! enqueue {
    ($to:expr, $($name:ident).+($($argument:expr),* $(,)?)) => {{
        use $crate::backends::opencl::{command::Enqueue, library::cl};
        let Enqueue { queue, after, event, .. } = $to;
        let list = after.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        cl!($($name).+(queue, $($argument,)* after.is_some().into(), list, event))
    }};
}

/// Makes an [`Owned`] from a call that creates an object, or from a reference that is ours already.
macro_rules! owned {
    ($($create:ident).+($($argument:expr),*), $release:ident) => {{
        use $crate::backends::opencl::library::{cl_create, owned};
        cl_create!($($create).+($($argument),*)).map(|raw| owned!(raw, $release))
    }};
    ($raw:expr, $release:ident) => {{
        use $crate::backends::opencl::library::{Owned, cl};
        Owned::new($raw, |raw| _ = cl!($release(raw)))
    }};
}
pub(super) use {cl, cl_create, enqueue, invoke, owned};

/// One reference to a driver's object, which is released on drop.
pub(crate) struct Owned(usize, unsafe fn(*mut c_void));

impl Owned {
    /// Takes over one reference to `raw`, which `release` must give back.
    pub(super) unsafe fn new(raw: *mut c_void, release: unsafe fn(*mut c_void)) -> Self {
        Self(raw as usize, release)
    }

    pub(super) fn raw(&self) -> *mut c_void {
        self.0 as *mut c_void
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the reference is ours, and is released once.
        unsafe { (self.1)(self.raw()) }
    }
}

pub(super) fn check((call, status): (&'static str, Option<cl_int>)) -> Result<()> {
    match status.unwrap_or(codes::DLOPEN_FUNCTION_NOT_AVAILABLE) {
        0 => Ok(()),
        code => Err(error(call, code)),
    }
}

/// What NVIDIA's driver returns once a kernel has faulted.
const NVIDIA_FAULT: cl_int = -9999;

/// Whether this error from a wait means that the work is over: its event has a negative status, or
/// the driver is one that reports a fault as a lack of resources.
pub(super) fn ends_work(code: cl_int, faults_as_exhaustion: bool) -> bool {
    code == codes::CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST
        || (faults_as_exhaustion && matches!(code, NVIDIA_FAULT | codes::CL_OUT_OF_RESOURCES))
}

#[cold]
pub(crate) fn error(call: &'static str, code: cl_int) -> Error {
    let cause = DriverCode { call, name: codes::error_text(code), code };
    match code {
        // After a failed wait, nobody knows what became of the work.
        _ if matches!(call, "clFinish" | "clWaitForEvents" | "clGetEventInfo") => {
            Error::lost(cause)
        }
        codes::CL_MEM_OBJECT_ALLOCATION_FAILURE | codes::CL_OUT_OF_HOST_MEMORY => {
            Error::out_of_memory(cause)
        }
        // After a command ends abnormally, the specification promises nothing of its context.
        codes::CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST
        | codes::CL_INVALID_COMMAND_QUEUE
        | codes::CL_DEVICE_NOT_AVAILABLE
        | NVIDIA_FAULT => Error::lost(cause),
        _ => Error::driver(cause),
    }
}

/// While allocating, a lack of resources is a lack of memory.
pub(super) fn exhaustion(error: Error) -> Error {
    match error {
        Error::Driver { cause, .. } | Error::DeviceLost { cause, .. }
            if matches!(
                cause.code,
                codes::CL_OUT_OF_RESOURCES | codes::CL_MEM_OBJECT_ALLOCATION_FAILURE
            ) =>
        {
            Error::out_of_memory(cause)
        }
        other => other,
    }
}
