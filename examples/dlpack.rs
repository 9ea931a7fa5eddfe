//! A C library through which Python exchanges DLPack tensors with memdom. `dlpack.py` drives it:
//!
//! ```sh
//! cargo build --features dlpack --example dlpack
//! python3 examples/dlpack.py target/debug/examples/libdlpack.so
//! ```
//!
//! A call that fails prints why, and returns null or `false`.

use std::{
    error::Error,
    ffi::{CStr, c_char, c_void},
    ptr, slice,
};

use memdom::{
    Domain,
    dlpack::{
        Tensor,
        dlpark::{
            Managed, ManagedTensorBase,
            ffi::{DLDataType, DLManagedTensor, DLManagedTensorVersioned},
        },
    },
};

type Outcome<T> = Result<T, Box<dyn Error>>;

fn report<T>(call: impl FnOnce() -> Outcome<T>) -> Option<T> {
    call().inspect_err(|error| eprintln!("memdom: {error}")).ok()
}

/// A matrix of `float32` in the named domain.
///
/// # Safety
///
/// `domain` is a C string, and `items` has `rows * columns` items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tensor_create(
    domain: *const c_char,
    items: *const f32,
    rows: usize,
    columns: usize,
) -> Option<Box<Tensor>> {
    // SAFETY: the caller's conditions.
    let (domain, items) =
        unsafe { (CStr::from_ptr(domain), slice::from_raw_parts(items, rows * columns)) };
    report(|| {
        let handle = Domain::open(domain.to_str()?)?.create_from(bytemuck::cast_slice(items))?;
        Ok(Box::new(Tensor::new(handle, DLDataType::F32, &[rows, columns])))
    })
}

/// Consumes the tensor, and gives a `DLManagedTensorVersioned` or a `DLManagedTensor`.
#[unsafe(no_mangle)]
pub extern "C" fn tensor_export(tensor: Box<Tensor>, versioned: bool) -> *mut c_void {
    fn export<M: ManagedTensorBase>(tensor: Tensor) -> Outcome<*mut c_void> {
        Ok(tensor.export::<M>().map_err(|(error, _)| error)?.into_raw().cast())
    }
    let export =
        if versioned { export::<DLManagedTensorVersioned> } else { export::<DLManagedTensor> };
    report(|| export(*tensor)).unwrap_or(ptr::null_mut())
}

/// Takes over a `DLManagedTensorVersioned` or a `DLManagedTensor`.
///
/// # Safety
///
/// `managed` is a live tensor of that type, and the conditions of `Tensor::import` hold.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tensor_import(
    managed: *mut c_void,
    versioned: bool,
) -> Option<Box<Tensor>> {
    // SAFETY: the caller's conditions.
    report(|| unsafe {
        Ok(Box::new(match versioned {
            true => Tensor::import(Managed::<DLManagedTensorVersioned>::from_raw(managed.cast())?)?,
            false => Tensor::import(Managed::<DLManagedTensor>::from_raw(managed.cast())?)?,
        }))
    })
}

/// Copies out the first `len` bytes, in the order in which they are stored.
///
/// # Safety
///
/// `out` has `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tensor_read(tensor: &Tensor, out: *mut u8, len: usize) -> bool {
    // SAFETY: the caller's condition.
    let out = unsafe { slice::from_raw_parts_mut(out, len) };
    report(|| Ok(tensor.handle.read(0, out)?)).is_some()
}

/// Sets every `float32` of the tensor.
#[unsafe(no_mangle)]
pub extern "C" fn tensor_fill(tensor: &mut Tensor, value: f32) -> bool {
    report(|| Ok(tensor.handle.fill(.., &value.to_ne_bytes())?)).is_some()
}

/// Drops the tensor.
#[unsafe(no_mangle)]
pub extern "C" fn tensor_drop(_tensor: Box<Tensor>) {}

/// The bytes in use in the named domain, or -1 if it does not open.
///
/// # Safety
///
/// `domain` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn domain_in_use(domain: *const c_char) -> isize {
    // SAFETY: the caller's condition.
    let domain = Domain::open(&unsafe { CStr::from_ptr(domain) }.to_string_lossy());
    domain.map_or(-1, |domain| domain.stats().in_use.cast_signed())
}
