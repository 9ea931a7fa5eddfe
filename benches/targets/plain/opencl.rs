//! OpenCL through cl3's function table, with no events.

use std::{
    ffi::{CStr, c_void},
    ops::Range,
    ptr::{null, null_mut},
    rc::Rc,
    sync::Mutex,
};

use cl3::ext::*;
use memdom::{Domain, Kind};

use super::Plain;

/// NVIDIA's driver refuses an allocation now and then while other threads allocate or free.
static SVM_CALLS: Mutex<()> = Mutex::new(());

pub fn loader() -> &'static cl3::OpenClRuntime {
    cl3::load_library().as_ref().unwrap()
}

/// The domain's own context, as with CUDA's primary one. A card takes time to switch between two.
pub fn context(domain: &Domain) -> (cl_platform_id, cl_device_id, cl_context) {
    let (context, device) = domain.to_opencl().unwrap();
    let platform = cl3::device::get_device_info(device, CL_DEVICE_PLATFORM).unwrap().to_ptr();
    (platform as _, device, context)
}

/// A queue, and the functions of its platform's USM extension.
pub struct Stream {
    pub queue: cl_command_queue,
    context: cl_context,
    device: cl_device_id,
    host_alloc: clHostMemAllocINTEL_t,
    device_alloc: clDeviceMemAllocINTEL_t,
    shared_alloc: clSharedMemAllocINTEL_t,
    copy: clEnqueueMemcpyINTEL_t,
    fill: clEnqueueMemFillINTEL_t,
    free: clMemFreeINTEL_t,
}

impl Drop for Stream {
    fn drop(&mut self) {
        loader().clReleaseCommandQueue(self.queue);
    }
}

pub struct Memory {
    pub stream: Rc<Stream>,
    kind: Kind,
    /// A `cl_mem`, or an SVM or USM pointer.
    pub object: *mut c_void,
    mapped: *mut u8,
    len: usize,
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
        let (platform, device, context) = context(domain);
        // SAFETY: each field has the type of the extension that is named for it.
        let stream = unsafe {
            Stream {
                queue: loader().clCreateCommandQueue(context, device, 0, null_mut()).unwrap(),
                context,
                device,
                host_alloc: extension(platform, c"clHostMemAllocINTEL"),
                device_alloc: extension(platform, c"clDeviceMemAllocINTEL"),
                shared_alloc: extension(platform, c"clSharedMemAllocINTEL"),
                copy: extension(platform, c"clEnqueueMemcpyINTEL"),
                fill: extension(platform, c"clEnqueueMemFillINTEL"),
                free: extension(platform, c"clMemFreeINTEL"),
            }
        };
        Self::allocate(Rc::new(stream), domain.kind(), len)
    }

    fn allocate(stream: Rc<Stream>, kind: Kind, len: usize) -> Self {
        let (cl, context, device, ignored) = (loader(), stream.context, stream.device, null_mut());
        let buffer = |flags| cl.clCreateBuffer(context, flags, len, null_mut(), ignored);
        let svm = |grain| {
            let _alone = SVM_CALLS.lock();
            (0..100)
                .filter_map(|_| cl.clSVMAlloc(context, CL_MEM_READ_WRITE | grain, len, 0))
                .find(|made| !made.is_null())
        };
        // SAFETY: each extension gets a live context and device.
        let object = unsafe {
            match kind {
                Kind::OpenCl => buffer(CL_MEM_READ_WRITE),
                Kind::OpenClPinned => buffer(CL_MEM_ALLOC_HOST_PTR),
                Kind::SvmCoarse => svm(0),
                Kind::SvmFine => svm(CL_MEM_SVM_FINE_GRAIN_BUFFER),
                Kind::UsmHost => stream.host_alloc.map(|f| f(context, null(), len, 0, ignored)),
                Kind::UsmDevice => {
                    stream.device_alloc.map(|f| f(context, device, null(), len, 0, ignored))
                }
                _ => stream.shared_alloc.map(|f| f(context, device, null(), len, 0, ignored)),
            }
        };
        let object = object.filter(|object| !object.is_null()).unwrap();
        let mut memory = Self { stream, kind, object, mapped: null_mut(), len };
        memory.mapped = match kind {
            Kind::OpenClPinned => memory.map_buffer(0, len, CL_MAP_READ | CL_MAP_WRITE).cast(),
            Kind::SvmFine | Kind::UsmHost | Kind::UsmShared => object.cast(),
            _ => null_mut(),
        };
        memory
    }

    fn map_buffer(&self, offset: usize, len: usize, flags: cl_map_flags) -> *mut c_void {
        let (queue, buffer, event, status) =
            (self.stream.queue, self.object, null_mut(), null_mut());
        loader()
            .clEnqueueMapBuffer(
                queue,
                buffer,
                CL_TRUE,
                flags,
                offset,
                len,
                0,
                null(),
                event,
                status,
            )
            .unwrap()
    }

    fn unmap_buffer(&self, at: *mut c_void) {
        let (queue, buffer) = (self.stream.queue, self.object);
        succeed(loader().clEnqueueUnmapMemObject(queue, buffer, at, 0, null(), null_mut()));
    }

    fn is_svm(&self) -> bool {
        matches!(self.kind, Kind::SvmCoarse | Kind::SvmFine)
    }

    fn at(&self, offset: usize) -> *mut c_void {
        self.object.wrapping_byte_add(offset)
    }

    /// With a pattern of 128 bytes, and writes for the ends. The pattern divides the range's start.
    unsafe fn fill_by_lines(&self, Range { start, end }: Range<usize>, pattern: &[u8]) {
        let line = pattern.repeat(128 / pattern.len());
        let first = start.next_multiple_of(128).min(end);
        let last = (end / 128 * 128).max(first);
        // SAFETY: the parts cover the caller's range, and the writes end before `line` goes.
        unsafe {
            (first < last).then(|| self.start_fill(first, last - first, &line));
            for (at, len) in [(start, first - start), (last, end - last)] {
                (len > 0).then(|| self.start_write(at, line.as_ptr(), len));
            }
        }
        self.finish();
    }

    unsafe fn copy_pointers(&self, to: *mut c_void, from: *const c_void, len: usize) {
        match self.is_svm() {
            true => succeed(loader().clEnqueueSVMMemcpy(
                self.stream.queue,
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
                self.stream.copy.unwrap()(
                    self.stream.queue,
                    CL_FALSE,
                    to,
                    from,
                    len,
                    0,
                    null(),
                    null_mut(),
                )
            }),
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let cl = loader();
        if self.kind == Kind::OpenClPinned {
            self.unmap_buffer(self.mapped.cast());
            self.finish();
        }
        match self.kind {
            Kind::OpenCl | Kind::OpenClPinned => _ = cl.clReleaseMemObject(self.object),
            _ if self.is_svm() => {
                let _alone = SVM_CALLS.lock();
                cl.clSVMFree(self.stream.context, self.object);
            }
            // SAFETY: the pointer is this context's, and its work is finished.
            _ => _ = unsafe { self.stream.free.unwrap()(self.stream.context, self.object) },
        }
    }
}

impl Plain for Memory {
    unsafe fn start_write(&self, offset: usize, from: *const u8, len: usize) {
        match self.kind {
            Kind::OpenCl => succeed(loader().clEnqueueWriteBuffer(
                self.stream.queue,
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
                self.stream.queue,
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

    unsafe fn start_copy(&self, to: usize, (source, from): (&dyn Plain, usize), len: usize) {
        match self.kind {
            Kind::OpenCl => succeed(loader().clEnqueueCopyBuffer(
                self.stream.queue,
                source.object() as _,
                self.object,
                from,
                to,
                len,
                0,
                null(),
                null_mut(),
            )),
            // SAFETY: the caller's condition.
            _ => unsafe { self.copy_pointers(self.at(to), (source.object() + from) as _, len) },
        }
    }

    unsafe fn start_fill(&self, offset: usize, len: usize, pattern: &[u8]) {
        // NVIDIA's driver counts a buffer's patterns in 31 bits, and leaves part of an SVM fill of
        // several GiB undone.
        const MOST: usize = 1 << 30;
        if self.kind == Kind::OpenCl && (offset + len) / pattern.len() >= 2 * MOST {
            // SAFETY: the caller's condition.
            return unsafe { self.fill_by_lines(offset..offset + len, pattern) };
        }
        if len > MOST && self.kind != Kind::OpenCl {
            // SAFETY: the caller's condition, and the pattern divides the step.
            return (0..len).step_by(MOST).for_each(|at| unsafe {
                self.start_fill(offset + at, MOST.min(len - at), pattern)
            });
        }
        let (cl, bytes, period) = (loader(), pattern.as_ptr().cast(), pattern.len());
        match self.kind {
            Kind::OpenCl => succeed(cl.clEnqueueFillBuffer(
                self.stream.queue,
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
                self.stream.queue,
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
                self.stream.fill.unwrap()(
                    self.stream.queue,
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
                    self.stream.queue,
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

    unsafe fn start_copy_rows(
        &self,
        to: usize,
        source: &dyn Plain,
        pitches: [usize; 2],
        extent: [usize; 2],
    ) {
        if self.kind != Kind::OpenCl {
            // SAFETY: the caller's condition.
            return unsafe { super::copy_row_by_row(self, to, source, pitches, extent) };
        }
        let (origin, region) = ([0; 3], [extent[0], extent[1], 1]);
        succeed(loader().clEnqueueCopyBufferRect(
            self.stream.queue,
            source.object() as _,
            self.object,
            origin.as_ptr(),
            [to, 0, 0].as_ptr(),
            region.as_ptr(),
            pitches[1],
            0,
            pitches[0],
            0,
            0,
            null(),
            null_mut(),
        ));
    }

    unsafe fn start_migrate(&self, offset: usize, len: usize) {
        let (cl, queue, at) = (loader(), self.stream.queue, self.at(offset).cast_const());
        succeed(match self.kind {
            Kind::OpenCl => {
                cl.clEnqueueMigrateMemObjects(queue, 1, &self.object, 0, 0, null(), null_mut())
            }
            _ => cl.clEnqueueSVMMigrateMem(queue, 1, &at, &len, 0, 0, null(), null_mut()),
        });
    }

    fn object(&self) -> usize {
        self.object as usize
    }

    fn sibling(&self, len: usize) -> Box<dyn Plain> {
        Box::new(Self::allocate(self.stream.clone(), self.kind, len))
    }

    fn map(&self, offset: usize, len: usize, writable: bool) -> bool {
        let (cl, flags) = (loader(), CL_MAP_READ | if writable { CL_MAP_WRITE } else { 0 });
        match self.kind {
            Kind::OpenCl => self.unmap_buffer(self.map_buffer(offset, len, flags)),
            Kind::SvmCoarse => {
                succeed(cl.clEnqueueSVMMap(
                    self.stream.queue,
                    CL_TRUE,
                    flags,
                    self.at(offset),
                    len,
                    0,
                    null(),
                    null_mut(),
                ));
                succeed(cl.clEnqueueSVMUnmap(
                    self.stream.queue,
                    self.at(offset),
                    0,
                    null(),
                    null_mut(),
                ));
            }
            _ => return false,
        }
        self.finish();
        true
    }

    fn flush(&self) {
        succeed(loader().clFlush(self.stream.queue));
    }

    fn finish(&self) {
        succeed(loader().clFinish(self.stream.queue));
    }

    fn len(&self) -> usize {
        self.len
    }

    fn address(&self) -> Option<*mut u8> {
        (!self.mapped.is_null()).then_some(self.mapped)
    }
}
