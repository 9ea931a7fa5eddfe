//! Commands as CUDA calls.

use std::{ffi::c_void, ptr};

use cudarc::driver::sys::{self, CUmem_advise as Advise, CUmemorytype};
use smallvec::SmallVec;

use super::{
    Cuda, Event,
    kernel::Function,
    library::{check, cu},
};
use crate::{
    Error, Kind, Result,
    base::Place,
    driver::{Advice, Command, Helper, Side},
};

/// `CU_DEVICE_CPU`.
const CPU: sys::CUdevice = -1;

fn address(place: Place) -> sys::CUdeviceptr {
    place.address() as u64
}

impl Cuda {
    /// The context must be current. The conditions of `Driver::submit` apply.
    pub(super) unsafe fn enqueue(&self, stream: sys::CUstream, command: Command<'_>) -> Result<()> {
        // SAFETY: each arm passes on places, lengths and fences that the caller vouches for.
        unsafe {
            match command {
                Command::Marker | Command::Publish { .. } | Command::Unmap { .. } => Ok(()),
                Command::Await(fence) => {
                    cu!(cuStreamWaitEvent(stream, fence.downcast::<Event>().raw(), 0))
                }
                // Left to choose, the driver may copy managed memory on the host, and block meanwhile.
                Command::Copy { dst, src, len } => match (dst.kind, src.kind) {
                    (Kind::Cuda | Kind::CudaManaged, Kind::Host | Kind::CudaPinned) => {
                        cu!(cuMemcpyHtoDAsync_v2(address(dst), src.pointer(), len, stream))
                    }
                    (Kind::Host | Kind::CudaPinned, Kind::Cuda | Kind::CudaManaged) => {
                        cu!(cuMemcpyDtoHAsync_v2(dst.pointer(), address(src), len, stream))
                    }
                    (Kind::Cuda | Kind::CudaManaged, Kind::Cuda | Kind::CudaManaged) => {
                        cu!(cuMemcpyDtoDAsync_v2(address(dst), address(src), len, stream))
                    }
                    _ => cu!(cuMemcpyAsync(address(dst), address(src), len, stream)),
                },
                Command::CopyRows { dst, src, width, rows } => {
                    cu!(cuMemcpy2DAsync_v2(&rows_of(dst, src, width, rows), stream))
                }
                Command::CopyRuns { .. } => Err(Error::unsupported("CUDA takes no list of runs")),
                Command::Fill { dst, len, pattern } => match *pattern {
                    [a, b, c, d] => {
                        let value = u32::from_ne_bytes([a, b, c, d]);
                        cu!(cuMemsetD32Async(address(dst), value, len / 4, stream))
                    }
                    [a, b] => {
                        let value = u16::from_ne_bytes([a, b]);
                        cu!(cuMemsetD16Async(address(dst), value, len / 2, stream))
                    }
                    _ => cu!(cuMemsetD8Async(address(dst), pattern[0], len, stream)),
                },
                Command::Helper { kernel, memory, values, groups } => {
                    self.launch_helper(stream, kernel, memory, values, groups)
                }
                Command::Migrate { at, len, to } if self.migrates(at) => {
                    let status = (self.library.prefetch)(address(at), len, self.side(to), stream);
                    check("cuMemPrefetchAsync", status)
                }
                Command::Migrate { .. } => Ok(()),
                Command::Advise { at, len, advice } => self.advise(at, len, advice),
                Command::Launch(call) => call.function::<Function>()?.launch(stream, call),
            }
        }
    }

    fn migrates(&self, place: Place) -> bool {
        place.kind == Kind::CudaManaged && self.pages_on_demand
    }

    fn side(&self, side: Side) -> sys::CUdevice {
        if side == Side::Host { CPU } else { self.device }
    }

    unsafe fn advise(&self, at: Place, len: usize, advice: Advice) -> Result<()> {
        let send = |value: u32, device| {
            // SAFETY: the range is live, and the driver checks the value.
            check("cuMemAdvise", unsafe { (self.library.advise)(address(at), len, value, device) })
        };
        let here = |value: Advise| send(value as u32, self.device);
        match advice {
            Advice::Raw(value) => send(value, self.device),
            Advice::AccessedByDevice | Advice::Normal if at.kind == Kind::Cuda => {
                // SAFETY: the context is current, and the place is live.
                unsafe { self.set_peer_access(at, matches!(advice, Advice::AccessedByDevice)) }
            }
            _ if !self.migrates(at) => Ok(()),
            Advice::ReadMostly => here(Advise::CU_MEM_ADVISE_SET_READ_MOSTLY),
            Advice::Prefer(side) => {
                send(Advise::CU_MEM_ADVISE_SET_PREFERRED_LOCATION as u32, self.side(side))
            }
            Advice::AccessedByDevice => here(Advise::CU_MEM_ADVISE_SET_ACCESSED_BY),
            Advice::Normal => {
                here(Advise::CU_MEM_ADVISE_UNSET_READ_MOSTLY)?;
                here(Advise::CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION)?;
                here(Advise::CU_MEM_ADVISE_UNSET_ACCESSED_BY)
            }
        }
    }

    /// Enables access to the device that owns `at`, or undoes that. For this device's own memory
    /// it does nothing. The context must be current.
    unsafe fn set_peer_access(&self, at: Place, enable: bool) -> Result<()> {
        let mut peer: sys::CUcontext = ptr::null_mut();
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT;
        // SAFETY: this attribute is a context, and the driver checks the address.
        let asked =
            unsafe { cu!(cuPointerGetAttribute((&raw mut peer).cast(), attribute, address(at))) };
        // Adopted memory from a stream's pool has no context.
        if asked.is_err() || peer.is_null() || peer.addr() == self.context()?.0 {
            return Ok(());
        }
        if !enable {
            let ours =
                self.enabled_peers.lock().extract_if(.., |known| *known == peer.addr()).count();
            // SAFETY: the peer owns live memory, so it is a live context.
            return if ours > 0 { unsafe { cu!(cuCtxDisablePeerAccess(peer)) } } else { Ok(()) };
        }
        // SAFETY: as above.
        match unsafe { sys::cuCtxEnablePeerAccess(peer, 0) } {
            sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            status => check("cuCtxEnablePeerAccess", status as i32)
                .map(|()| self.enabled_peers.lock().push(peer.addr())),
        }
    }

    unsafe fn launch_helper(
        &self,
        stream: sys::CUstream,
        kernel: Helper,
        memory: &[Place],
        values: &[u64],
        groups: usize,
    ) -> Result<()> {
        let (Some(Some(functions)), Ok(groups), Ok(group)) =
            (self.helpers.get(), u32::try_from(groups), u32::try_from(Helper::GROUP))
        else {
            return Err(Error::unsupported("the helper kernels cannot run"));
        };
        let kernel = functions[kernel as usize] as sys::CUfunction;
        let mut arguments: SmallVec<[*mut c_void; 4]> =
            memory.iter().map(|place| (&raw const place.base).cast_mut().cast()).collect();
        arguments.push(values.as_ptr().cast_mut().cast());
        let (values, none) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the arguments match the kernel, and the driver copies them before it returns.
        unsafe { cu!(cuLaunchKernel(kernel, groups, 1, 1, group, 1, 1, 0, stream, values, none)) }
    }
}

fn rows_of(
    (dst, dst_pitch): (Place, usize),
    (src, src_pitch): (Place, usize),
    width: usize,
    rows: usize,
) -> sys::CUDA_MEMCPY2D {
    let memory_type = |place: Place| match place.kind {
        Kind::Host | Kind::CudaPinned => CUmemorytype::CU_MEMORYTYPE_HOST,
        _ => CUmemorytype::CU_MEMORYTYPE_UNIFIED,
    };
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: memory_type(src),
        srcHost: src.pointer(),
        srcDevice: address(src),
        srcArray: ptr::null_mut(),
        srcPitch: src_pitch,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: memory_type(dst),
        dstHost: dst.pointer(),
        dstDevice: address(dst),
        dstArray: ptr::null_mut(),
        dstPitch: dst_pitch,
        WidthInBytes: width,
        Height: rows,
    }
}

#[cfg(feature = "testing")]
impl crate::driver::PlainCopy for super::Context {
    unsafe fn copy(&self, dst: Place, src: Place, len: usize) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for both ranges, and with unified addresses the copy takes any
        // kind of memory. An upload may return early, so it is awaited.
        unsafe {
            cu!(cuMemcpy(address(dst), address(src), len))
                .and(cu!(cuStreamSynchronize(ptr::null_mut())))
        }
    }
}
