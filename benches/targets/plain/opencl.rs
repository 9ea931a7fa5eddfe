//! OpenCL through cl3's function table, with no events.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_void},
    ptr::{null, null_mut},
    sync::Mutex,
};

use cl3::ext::*;
use memdom::{Domain, Kind};

use super::Plain;

pub fn loader() -> &'static cl3::OpenClRuntime {
    cl3::load_library().as_ref().unwrap()
}

/// One context for each device, for the whole run.
pub fn context(domain: &Domain) -> (cl_platform_id, cl_device_id, cl_context) {
    static CONTEXTS: Mutex<BTreeMap<usize, [usize; 3]>> = Mutex::new(BTreeMap::new());
    let number = super::number(domain);
    let [platform, device, context] =
        *CONTEXTS.lock().unwrap().entry(number).or_insert_with(|| {
            let devices = |platform| {
                cl3::device::get_device_ids(platform, CL_DEVICE_TYPE_ALL).unwrap_or_default()
            };
            let platforms = cl3::platform::get_platform_ids().unwrap();
            let mut all = platforms
                .into_iter()
                .flat_map(|p| devices(p).into_iter().map(move |device| (p, device)));
            let (platform, device) = all.nth(number).unwrap();
            let context =
                cl3::context::create_context(&[device], null(), None, null_mut()).unwrap();
            [platform, device, context].map(|object| object as usize)
        });
    (platform as _, device as _, context as _)
}

pub struct Memory {
    pub queue: cl_command_queue,
    context: cl_context,
    kind: Kind,
    /// A `cl_mem`, or an SVM or USM pointer.
    pub object: *mut c_void,
    mapped: *mut u8,
    len: usize,
    usm_copy: clEnqueueMemcpyINTEL_t,
    usm_fill: clEnqueueMemFillINTEL_t,
    usm_free: clMemBlockingFreeINTEL_t,
}

fn succeed(status: impl Into<Option<cl_int>>) {
    assert_eq!(status.into(), Some(CL_SUCCESS));
}

/// `F` is the optional function type of that name.
unsafe fn extension<F>(platform: cl_platform_id, name: &CStr) -> F {
    // SAFETY: the caller's condition, and null stands for `None`.
    unsafe {
        std::mem::transmute_copy(
            &loader().clGetExtensionFunctionAddressForPlatform(platform, name.as_ptr()).unwrap(),
        )
    }
}

impl Memory {
    pub fn new(domain: &Domain, len: usize) -> Self {
        let ((platform, device, context), kind, cl, ignored) =
            (context(domain), domain.kind(), loader(), null_mut());
        let queue = cl.clCreateCommandQueue(context, device, 0, ignored).unwrap();
        // SAFETY: each extension has its own type, and gets a live context and device.
        unsafe {
            let object = match kind {
                Kind::OpenCl => {
                    cl.clCreateBuffer(context, CL_MEM_READ_WRITE, len, null_mut(), ignored)
                }
                Kind::OpenClPinned => {
                    cl.clCreateBuffer(context, CL_MEM_ALLOC_HOST_PTR, len, null_mut(), ignored)
                }
                Kind::SvmCoarse => cl.clSVMAlloc(context, CL_MEM_READ_WRITE, len, 0),
                Kind::SvmFine => {
                    cl.clSVMAlloc(context, CL_MEM_READ_WRITE | CL_MEM_SVM_FINE_GRAIN_BUFFER, len, 0)
                }
                Kind::UsmHost => {
                    extension::<clHostMemAllocINTEL_t>(platform, c"clHostMemAllocINTEL")
                        .map(|allocate| allocate(context, null(), len, 0, ignored))
                }
                _ => {
                    let name = if kind == Kind::UsmDevice {
                        c"clDeviceMemAllocINTEL"
                    } else {
                        c"clSharedMemAllocINTEL"
                    };
                    extension::<clDeviceMemAllocINTEL_t>(platform, name)
                        .map(|allocate| allocate(context, device, null(), len, 0, ignored))
                }
            };
            let object = object.filter(|object| !object.is_null()).unwrap();
            let both_ways = CL_MAP_READ | CL_MAP_WRITE;
            let mapped = match kind {
                Kind::OpenClPinned => cl
                    .clEnqueueMapBuffer(
                        queue,
                        object,
                        CL_TRUE,
                        both_ways,
                        0,
                        len,
                        0,
                        null(),
                        null_mut(),
                        ignored,
                    )
                    .unwrap(),
                Kind::SvmFine | Kind::UsmHost | Kind::UsmShared => object,
                _ => null_mut(),
            };
            Self {
                queue,
                context,
                kind,
                object,
                mapped: mapped.cast(),
                len,
                usm_copy: extension(platform, c"clEnqueueMemcpyINTEL"),
                usm_fill: extension(platform, c"clEnqueueMemFillINTEL"),
                usm_free: extension(platform, c"clMemBlockingFreeINTEL"),
            }
        }
    }

    fn is_svm(&self) -> bool {
        matches!(self.kind, Kind::SvmCoarse | Kind::SvmFine)
    }

    fn at(&self, offset: usize) -> *mut c_void {
        self.object.wrapping_byte_add(offset)
    }

    unsafe fn copy_pointers(&self, to: *mut c_void, from: *const c_void, len: usize) {
        match self.is_svm() {
            true => succeed(loader().clEnqueueSVMMemcpy(
                self.queue,
                CL_FALSE,
                to,
                from,
                len,
                0,
                null(),
                null_mut(),
            )),
            // SAFETY: the caller's condition.
            false => succeed(unsafe {
                self.usm_copy.unwrap()(self.queue, CL_FALSE, to, from, len, 0, null(), null_mut())
            }),
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let cl = loader();
        if self.kind == Kind::OpenClPinned {
            cl.clEnqueueUnmapMemObject(
                self.queue,
                self.object,
                self.mapped.cast(),
                0,
                null(),
                null_mut(),
            );
        }
        self.finish();
        match self.kind {
            Kind::OpenCl | Kind::OpenClPinned => _ = cl.clReleaseMemObject(self.object),
            _ if self.is_svm() => _ = cl.clSVMFree(self.context, self.object),
            // SAFETY: the pointer is this context's, and its work is finished.
            _ => _ = unsafe { self.usm_free.unwrap()(self.context, self.object) },
        }
        cl.clReleaseCommandQueue(self.queue);
    }
}

impl Plain for Memory {
    unsafe fn start_write(&self, offset: usize, from: *const u8, len: usize) {
        match self.kind {
            Kind::OpenCl => succeed(loader().clEnqueueWriteBuffer(
                self.queue,
                self.object,
                CL_FALSE,
                offset,
                len,
                from.cast(),
                0,
                null(),
                null_mut(),
            )),
            // SAFETY: the caller's condition.
            _ => unsafe { self.copy_pointers(self.at(offset), from.cast(), len) },
        }
    }

    unsafe fn start_read(&self, offset: usize, to: *mut u8, len: usize) {
        match self.kind {
            Kind::OpenCl => succeed(loader().clEnqueueReadBuffer(
                self.queue,
                self.object,
                CL_FALSE,
                offset,
                len,
                to.cast(),
                0,
                null(),
                null_mut(),
            )),
            // SAFETY: the caller's condition.
            _ => unsafe { self.copy_pointers(to.cast(), self.at(offset), len) },
        }
    }

    unsafe fn start_copy(&self, to: usize, from: usize, len: usize) {
        match self.kind {
            Kind::OpenCl => succeed(loader().clEnqueueCopyBuffer(
                self.queue,
                self.object,
                self.object,
                from,
                to,
                len,
                0,
                null(),
                null_mut(),
            )),
            // SAFETY: the caller's condition.
            _ => unsafe { self.copy_pointers(self.at(to), self.at(from), len) },
        }
    }

    unsafe fn start_fill(&self, offset: usize, len: usize, pattern: &[u8]) {
        let (cl, bytes, period) = (loader(), pattern.as_ptr().cast(), pattern.len());
        match self.kind {
            Kind::OpenCl => succeed(cl.clEnqueueFillBuffer(
                self.queue,
                self.object,
                bytes,
                period,
                offset,
                len,
                0,
                null(),
                null_mut(),
            )),
            _ if self.is_svm() => succeed(cl.clEnqueueSVMMemFill(
                self.queue,
                self.at(offset),
                bytes,
                period,
                len,
                0,
                null(),
                null_mut(),
            )),
            // SAFETY: the caller's condition.
            _ => succeed(unsafe {
                self.usm_fill.unwrap()(
                    self.queue,
                    self.at(offset),
                    bytes,
                    period,
                    len,
                    0,
                    null(),
                    null_mut(),
                )
            }),
        }
    }

    unsafe fn start_rows(
        &self,
        up: bool,
        host: (*mut u8, usize),
        pitch: usize,
        [width, rows]: [usize; 2],
    ) {
        let (origin, region) = ([0; 3], [width, rows, 1]);
        macro_rules! rect {
            ($function:ident) => {
                succeed(loader().$function(
                    self.queue,
                    self.object,
                    CL_FALSE,
                    origin.as_ptr(),
                    origin.as_ptr(),
                    region.as_ptr(),
                    pitch,
                    0,
                    host.1,
                    0,
                    host.0.cast(),
                    0,
                    null(),
                    null_mut(),
                ))
            };
        }
        match self.kind {
            Kind::OpenCl if up => rect!(clEnqueueWriteBufferRect),
            Kind::OpenCl => rect!(clEnqueueReadBufferRect),
            // SAFETY: the caller's condition.
            _ => unsafe { super::row_by_row(self, up, host, pitch, [width, rows]) },
        }
    }

    fn map(&self, offset: usize, len: usize, writable: bool) -> bool {
        let (cl, flags) = (loader(), CL_MAP_READ | if writable { CL_MAP_WRITE } else { 0 });
        match self.kind {
            Kind::OpenCl => {
                let at = cl.clEnqueueMapBuffer(
                    self.queue,
                    self.object,
                    CL_TRUE,
                    flags,
                    offset,
                    len,
                    0,
                    null(),
                    null_mut(),
                    null_mut(),
                );
                succeed(cl.clEnqueueUnmapMemObject(
                    self.queue,
                    self.object,
                    at.unwrap(),
                    0,
                    null(),
                    null_mut(),
                ));
            }
            Kind::SvmCoarse => {
                succeed(cl.clEnqueueSVMMap(
                    self.queue,
                    CL_TRUE,
                    flags,
                    self.at(offset),
                    len,
                    0,
                    null(),
                    null_mut(),
                ));
                succeed(cl.clEnqueueSVMUnmap(self.queue, self.at(offset), 0, null(), null_mut()));
            }
            _ => return false,
        }
        self.finish();
        true
    }

    fn flush(&self) {
        succeed(loader().clFlush(self.queue));
    }

    fn finish(&self) {
        succeed(loader().clFinish(self.queue));
    }

    fn len(&self) -> usize {
        self.len
    }

    fn address(&self) -> Option<*mut u8> {
        (!self.mapped.is_null()).then_some(self.mapped)
    }
}
