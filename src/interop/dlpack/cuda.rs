//! The CUDA kinds in DLPack's terms, and their order with the other side's work.
#![forbid(unsafe_code)]

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use dlpark::ffi::{DLDevice, DLDeviceType};

use super::Exported;
use crate::{
    Domain, Error, Kind, MemoryHandle, Result,
    access::{Access, Allocation, Claim, Claims, Dependencies},
    interop::cuda::{
        context_of, driver_of, numbered,
        stream::{Stream, place},
    },
    ops::{Barrier, Cleared, Work},
};

pub(super) fn device_of(domain: &Domain) -> Result<Option<DLDevice>> {
    // The specification gives pinned and managed memory the number 0.
    let unnumbered = |device_type| Some(DLDevice { device_type, device_id: 0 });
    Ok(match domain.kind() {
        Kind::Cuda => {
            domain.device().connection.open()?;
            Some(DLDevice::cuda(driver_of(domain)?.device))
        }
        Kind::CudaPinned => unnumbered(DLDeviceType::CUDAHOST),
        Kind::CudaManaged => unnumbered(DLDeviceType::CUDAMANAGED),
        _ => None,
    })
}

/// The domain of a tensor's memory. Refuses an address that the device would fault on.
pub(super) fn domain_of(device: DLDevice, address: usize, len: usize) -> Result<Domain> {
    let number = usize::try_from(device.device_id);
    let mut plain =
        numbered(number.map_err(|_| Error::invalid("the device's number is negative"))?)?;
    if device.device_type != DLDeviceType::CUDA && device.device_id == 0 && len > 0 {
        // The specification gives such memory the number 0 on every card, so ask the driver.
        plain.device().connection.check()?;
        plain = driver_of(&plain)?.ordinal_of(address).map_or(Ok(plain), numbered)?;
    }
    let domain = match device.device_type {
        DLDeviceType::CUDAHOST => plain.pinned(),
        DLDeviceType::CUDAMANAGED => plain.with_kind(Kind::CudaManaged)?,
        _ => plain,
    };
    let context = context_of(&domain)?;
    if len > 0 && !context.can_use(address, domain.kind() == Kind::Cuda)? {
        return Err(Error::invalid(format!("{address:#x} is no address in {domain}")));
    }
    Ok(domain)
}

/// Puts every use of the handle behind what is now on the legacy stream.
pub(super) fn follow_producer(handle: &MemoryHandle) -> Result<()> {
    if !context_of(handle.domain())?.legacy_stream_is_idle() {
        place(Barrier::on(handle.piece(), true), &Stream::legacy(handle.domain())?.timeline())?;
    }
    Ok(())
}

/// Consumers call the deleter with their kernels still running, on streams that we cannot know.
impl Drop for Exported {
    fn drop(&mut self) {
        let (piece, domain) = (self.0.piece(), self.0.domain());
        if piece.len > 0 && driver_of(domain).is_ok() {
            let wait = WholeDevice(piece.allocation.clone(), piece.span(), Instant::now());
            // This fails only where the device can be used no more.
            _ = domain.device().returns().submit(wait, Dependencies::new());
        }
    }
}

/// Keeps memory from being recycled until all that its device was doing at some time has ended.
struct WholeDevice(Arc<Allocation>, Range<usize>, Instant);

impl Work for WholeDevice {
    fn claims(&self) -> Claims<'_> {
        let claim = Claim::new(&self.0, self.1.clone(), Access::Hint);
        Claims::from_iter([claim])
    }

    fn run(&self, _: Cleared<'_>) -> Result<()> {
        let device = self.0.domain.device();
        let context = context_of(&self.0.domain)?;
        // One wait serves every export that was dropped before it began. With a wait for each, a busy
        // device would never catch up.
        while device.waited_from.lock().is_none_or(|from| from <= self.2) {
            let from = Instant::now();
            match context.synchronize() {
                Ok(true) => *device.waited_from.lock() = Some(from),
                Ok(false) if !crate::base::process::is_exiting() => {
                    std::thread::sleep(Duration::from_millis(5))
                }
                Ok(false) => {
                    return Err(device
                        .connection
                        .lose(Error::unsupported("a graph is being captured")));
                }
                Err(error) => return Err(device.connection.lose(error)),
            }
        }
        Ok(())
    }
}
