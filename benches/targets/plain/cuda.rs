//! CUDA through cudarc's `sys` layer.

use std::{ptr, sync::Arc};

use cudarc::driver::{CudaContext, CudaStream, sys};
use memdom::{Domain, Kind};

use super::Plain;

/// The device's primary context, made current on this thread.
pub fn context(domain: &Domain) -> Arc<CudaContext> {
    CudaContext::new(super::number(domain)).unwrap()
}

pub struct Memory {
    pub stream: Arc<CudaStream>,
    pub pointer: u64,
    kind: Kind,
    len: usize,
}

impl Memory {
    pub fn new(domain: &Domain, len: usize) -> Self {
        let (stream, kind, mut pointer) =
            (context(domain).new_stream().unwrap(), domain.kind(), 0u64);
        // SAFETY: the context is current, and each call writes only the pointer.
        let status = unsafe {
            match kind {
                Kind::CudaPinned => sys::cuMemAllocHost_v2((&raw mut pointer).cast(), len),
                Kind::CudaManaged => sys::cuMemAllocManaged(&raw mut pointer, len, 1),
                _ => sys::cuMemAlloc_v2(&raw mut pointer, len),
            }
        };
        status.result().unwrap();
        Self { stream, pointer, kind, len }
    }

    fn at(&self, offset: usize) -> u64 {
        self.pointer + offset as u64
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the pointer came from the matching call, and its work is finished.
        unsafe {
            match self.kind {
                Kind::CudaPinned => sys::cuMemFreeHost(self.pointer as _),
                _ => sys::cuMemFree_v2(self.pointer),
            };
        }
    }
}

impl Plain for Memory {
    unsafe fn start_write(&self, offset: usize, from: *const u8, len: usize) {
        // SAFETY: the caller's condition.
        unsafe {
            sys::cuMemcpyHtoDAsync_v2(self.at(offset), from.cast(), len, self.stream.cu_stream())
        }
        .result()
        .unwrap();
    }

    unsafe fn start_read(&self, offset: usize, to: *mut u8, len: usize) {
        // SAFETY: the caller's condition.
        unsafe {
            sys::cuMemcpyDtoHAsync_v2(to.cast(), self.at(offset), len, self.stream.cu_stream())
        }
        .result()
        .unwrap();
    }

    unsafe fn start_copy(&self, to: usize, from: usize, len: usize) {
        // SAFETY: the caller's condition.
        unsafe {
            sys::cuMemcpyDtoDAsync_v2(self.at(to), self.at(from), len, self.stream.cu_stream())
        }
        .result()
        .unwrap();
    }

    unsafe fn start_fill(&self, offset: usize, len: usize, pattern: &[u8]) {
        // SAFETY: the caller's condition.
        unsafe { sys::cuMemsetD8Async(self.at(offset), pattern[0], len, self.stream.cu_stream()) }
            .result()
            .unwrap();
    }

    unsafe fn start_rows(
        &self,
        up: bool,
        host: (*mut u8, usize),
        pitch: usize,
        [width, rows]: [usize; 2],
    ) {
        use sys::CUmemorytype::{CU_MEMORYTYPE_HOST as HOST, CU_MEMORYTYPE_UNIFIED as UNIFIED};
        let copy = sys::CUDA_MEMCPY2D {
            srcMemoryType: if up { HOST } else { UNIFIED },
            dstMemoryType: if up { UNIFIED } else { HOST },
            srcPitch: if up { host.1 } else { pitch },
            dstPitch: if up { pitch } else { host.1 },
            srcHost: host.0.cast(),
            dstHost: host.0.cast(),
            srcDevice: self.pointer,
            dstDevice: self.pointer,
            srcArray: ptr::null_mut(),
            dstArray: ptr::null_mut(),
            srcXInBytes: 0,
            dstXInBytes: 0,
            srcY: 0,
            dstY: 0,
            WidthInBytes: width,
            Height: rows,
        };
        // SAFETY: the caller's condition.
        unsafe { sys::cuMemcpy2DAsync_v2(&copy, self.stream.cu_stream()) }.result().unwrap();
    }

    fn finish(&self) {
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamSynchronize(self.stream.cu_stream()) }.result().unwrap();
    }

    fn len(&self) -> usize {
        self.len
    }

    fn address(&self) -> Option<*mut u8> {
        (self.kind == Kind::CudaPinned).then_some(self.pointer as *mut u8)
    }
}
