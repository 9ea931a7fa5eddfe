//! CUDA through cudarc's `sys` layer.

use std::{
    ptr,
    sync::{Arc, LazyLock},
};

use cudarc::driver::{
    CudaContext, CudaStream,
    sys::{
        self,
        CUmemorytype::{self, CU_MEMORYTYPE_HOST as HOST, CU_MEMORYTYPE_UNIFIED as UNIFIED},
    },
};
use memdom::{Domain, Kind};

use super::Plain;

type Hint<A, B> = LazyLock<unsafe extern "C" fn(u64, usize, A, B) -> sys::CUresult>;

// CUDA 13's headers lack the first forms of these, which every driver has.
static PREFETCH: Hint<sys::CUdevice, sys::CUstream> =
    // SAFETY: the type is the one in `cuda.h`.
    LazyLock::new(|| *unsafe { sys::culib().get(b"cuMemPrefetchAsync") }.unwrap());
static ADVISE: Hint<sys::CUmem_advise, sys::CUdevice> =
    // SAFETY: as above.
    LazyLock::new(|| *unsafe { sys::culib().get(b"cuMemAdvise") }.unwrap());

/// The device's primary context, made current on this thread.
pub fn context(domain: &Domain) -> Arc<CudaContext> {
    CudaContext::new(super::number(domain)).unwrap()
}

/// The device's own pool, told to keep what it is given back.
pub fn keeping_pool(domain: &Domain) -> sys::CUmemoryPool {
    let (device, mut pool, mut keep) = (context(domain).cu_device(), ptr::null_mut(), u64::MAX);
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the device is open, and the attribute is a 64-bit number.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&raw mut pool, device).result().unwrap();
        sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep).cast()).result().unwrap();
    }
    pool
}

pub struct Memory {
    pub stream: Arc<CudaStream>,
    pub pointer: u64,
    kind: Kind,
    len: usize,
    /// Whether it came from the stream's pool.
    pooled: bool,
}

impl Memory {
    pub fn new(domain: &Domain, len: usize) -> Self {
        Self::allocate(context(domain).new_stream().unwrap(), domain.kind(), len, false)
    }

    fn allocate(stream: Arc<CudaStream>, kind: Kind, len: usize, pooled: bool) -> Self {
        let mut pointer = 0u64;
        // SAFETY: the context is current, and each call writes only the pointer.
        let status = unsafe {
            match kind {
                Kind::CudaPinned => sys::cuMemAllocHost_v2((&raw mut pointer).cast(), len),
                Kind::CudaManaged => sys::cuMemAllocManaged(&raw mut pointer, len, 1),
                _ if pooled => sys::cuMemAllocAsync(&raw mut pointer, len, stream.cu_stream()),
                _ => sys::cuMemAlloc_v2(&raw mut pointer, len),
            }
        };
        status.result().unwrap();
        Self { stream, pointer, kind, len, pooled }
    }

    fn at(&self, offset: usize) -> u64 {
        self.pointer + offset as u64
    }

    /// Each end is a type of memory, an address and a pitch. The conditions of [`Plain`] apply.
    unsafe fn start_rect(&self, [dst, src]: [(CUmemorytype, u64, usize); 2], extent: [usize; 2]) {
        let copy = sys::CUDA_MEMCPY2D {
            srcMemoryType: src.0,
            dstMemoryType: dst.0,
            srcPitch: src.2,
            dstPitch: dst.2,
            srcHost: src.1 as _,
            dstHost: dst.1 as _,
            srcDevice: src.1,
            dstDevice: dst.1,
            srcArray: ptr::null_mut(),
            dstArray: ptr::null_mut(),
            srcXInBytes: 0,
            dstXInBytes: 0,
            srcY: 0,
            dstY: 0,
            WidthInBytes: extent[0],
            Height: extent[1],
        };
        // SAFETY: the caller's condition.
        unsafe { sys::cuMemcpy2DAsync_v2(&copy, self.stream.cu_stream()) }.result().unwrap();
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the pointer came from the matching call, and its work is finished.
        unsafe {
            match self.kind {
                Kind::CudaPinned => sys::cuMemFreeHost(self.pointer as _),
                _ if self.pooled => sys::cuMemFreeAsync(self.pointer, self.stream.cu_stream()),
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

    unsafe fn start_copy(&self, to: usize, (source, from): (&dyn Plain, usize), len: usize) {
        let from = (source.object() + from) as u64;
        // SAFETY: the caller's condition.
        unsafe { sys::cuMemcpyDtoDAsync_v2(self.at(to), from, len, self.stream.cu_stream()) }
            .result()
            .unwrap();
    }

    unsafe fn start_fill(&self, offset: usize, len: usize, pattern: &[u8]) {
        let (at, stream) = (self.at(offset), self.stream.cu_stream());
        // SAFETY: the caller's condition.
        let status = unsafe {
            match pattern.try_into() {
                Ok(word) => sys::cuMemsetD32Async(at, u32::from_ne_bytes(word), len / 4, stream),
                Err(_) => sys::cuMemsetD8Async(at, pattern[0], len, stream),
            }
        };
        status.result().unwrap();
    }

    unsafe fn start_fill_rows(&self, pitch: usize, [width, rows]: [usize; 2], byte: u8) {
        let stream = self.stream.cu_stream();
        // SAFETY: the caller's condition.
        unsafe { sys::cuMemsetD2D8Async(self.pointer, pitch, byte, width, rows, stream) }
            .result()
            .unwrap();
    }

    unsafe fn start_rows(
        &self,
        up: bool,
        host: (*mut u8, usize),
        pitch: usize,
        extent: [usize; 2],
    ) {
        let (host, own) = ((HOST, host.0 as u64, host.1), (UNIFIED, self.pointer, pitch));
        // SAFETY: the caller's condition.
        unsafe { self.start_rect(if up { [own, host] } else { [host, own] }, extent) }
    }

    unsafe fn start_copy_rows(
        &self,
        to: usize,
        source: &dyn Plain,
        pitches: [usize; 2],
        extent: [usize; 2],
    ) {
        let from = (UNIFIED, source.object() as u64, pitches[1]);
        // SAFETY: the caller's condition.
        unsafe { self.start_rect([(UNIFIED, self.at(to), pitches[0]), from], extent) }
    }

    unsafe fn start_migrate(&self, offset: usize, len: usize) {
        let (device, stream) = (self.stream.context().cu_device(), self.stream.cu_stream());
        // SAFETY: the caller's condition.
        unsafe { PREFETCH(self.at(offset), len, device, stream) }.result().unwrap();
    }

    fn advise(&self, offset: usize, len: usize) {
        let advice = sys::CUmem_advise::CU_MEM_ADVISE_SET_PREFERRED_LOCATION;
        // SAFETY: advice changes no byte, and the driver checks the range.
        unsafe { ADVISE(self.at(offset), len, advice, self.stream.context().cu_device()) }
            .result()
            .unwrap();
    }

    #[cfg(feature = "dlpack")]
    fn take_back(&self) {
        let (name, mut address) =
            (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 0u64);
        // SAFETY: the context is current, and the attribute is an address.
        unsafe {
            sys::cuPointerGetAttribute((&raw mut address).cast(), name, self.pointer)
                .result()
                .unwrap();
            sys::cuCtxSynchronize().result().unwrap();
        }
        assert_eq!(address, self.pointer);
    }

    fn pins_in_place(&self) -> bool {
        self.kind == Kind::CudaPinned
    }

    fn import(&self, mut bytes: Vec<u8>) {
        if !self.pins_in_place() {
            return self.sibling(bytes.len()).write(0, &bytes);
        }
        // SAFETY: the bytes outlive their pin.
        unsafe {
            sys::cuMemHostRegister_v2(bytes.as_mut_ptr().cast(), bytes.len(), 0).result().unwrap();
            sys::cuMemHostUnregister(bytes.as_mut_ptr().cast()).result().unwrap();
        }
    }

    fn bind(&self) {
        self.stream.context().bind_to_thread().unwrap();
    }

    fn finish(&self) {
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamSynchronize(self.stream.cu_stream()) }.result().unwrap();
    }

    fn object(&self) -> usize {
        self.pointer as usize
    }

    fn sibling(&self, len: usize) -> Box<dyn Plain> {
        Box::new(Self::allocate(self.stream.clone(), self.kind, len, self.kind == Kind::Cuda))
    }

    fn len(&self) -> usize {
        self.len
    }

    fn address(&self) -> Option<*mut u8> {
        (self.kind == Kind::CudaPinned).then_some(self.pointer as *mut u8)
    }
}
