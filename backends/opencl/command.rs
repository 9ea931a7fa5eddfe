//! Commands as OpenCL calls.

use std::{ffi::c_void, ptr, sync::Arc};

use cl3::ext::*;
use smallvec::{SmallVec, smallvec};

use super::{
    OpenCl, arm, buffer,
    event::Event,
    kernel::Function,
    library::{Owned, cl, enqueue, owned},
};
use crate::{
    Error, Kind, Result,
    base::Place,
    driver::{Advice, Command, DriverFence, Side, Then, kernel::Binding},
};

/// The arguments that every enqueue call shares.
#[derive(Clone, Copy)]
pub(crate) struct Enqueue {
    pub(super) queue: cl_command_queue,
    pub(super) blocking: cl_bool,
    /// An event of another queue to wait for.
    pub(super) after: Option<cl_event>,
    /// Null unless a fence is wanted.
    pub(super) event: *mut cl_event,
}

impl Enqueue {
    pub(super) fn blocking(queue: cl_command_queue) -> Self {
        Self { queue, blocking: CL_TRUE, after: None, event: ptr::null_mut() }
    }

    /// For a call that is not the last of its command.
    pub(super) fn unwatched(self) -> Self {
        Self { blocking: CL_FALSE, event: ptr::null_mut(), ..self }
    }

    pub(super) fn after(self, event: &Option<Owned>) -> Self {
        Self { after: event.as_ref().map(Owned::raw), ..self }
    }

    /// `call` must enqueue one command with the arguments that it is given.
    pub(super) unsafe fn event_of(self, call: impl FnOnce(Self) -> Result<()>) -> Result<Owned> {
        let mut event = ptr::null_mut();
        call(Self { event: &raw mut event, ..self })?;
        // SAFETY: the command made this event for us.
        Ok(unsafe { owned!(event, clReleaseEvent) })
    }
}

fn is_usm(kind: Kind) -> bool {
    matches!(kind, Kind::UsmHost | Kind::UsmDevice | Kind::UsmShared)
}

fn mem(place: Place) -> cl_mem {
    place.object as cl_mem
}

/// The memory that a command uses.
fn places(command: Command<'_>) -> SmallVec<[Place; 8]> {
    use Command::*;
    match command {
        Copy { dst, src, .. } | CopyRows { dst: (dst, _), src: (src, _), .. } => {
            smallvec![dst, src]
        }
        Fill { dst: at, .. } | Unmap { at, .. } | Publish { at, .. } | Migrate { at, .. } => {
            smallvec![at]
        }
        Helper { memory, .. } => memory.into(),
        Launch(call) => call.bindings.iter().filter_map(Binding::place).collect(),
        Marker | Await(_) | Advise { .. } | CopyRuns { .. } => {
            smallvec![]
        }
    }
}

/// Whether the command's own event can stand for the work before it. If a migration finds nothing to
/// move, NVIDIA's driver completes its event at once, so commands that may be idle get a marker.
fn always_has_work(command: Command<'_>) -> bool {
    use Command::*;
    matches!(command, Copy { .. } | CopyRows { .. } | Fill { .. } | Helper { .. } | Launch(_))
}

impl OpenCl {
    /// The conditions of `Driver::submit` apply, here and to every method below.
    pub(super) unsafe fn enqueue(
        &self,
        queue: cl_command_queue,
        command: Command<'_>,
        then: Then,
    ) -> Result<Option<Arc<dyn DriverFence>>> {
        let attached = self.attached.among(places(command));
        let blocks = attached.is_empty() && self.read_should_block(command, then);
        let by_marker = then == Then::Wait && self.info.quirks.finish_skips_flushed;
        let mut made: cl_event = ptr::null_mut();
        let is_own_fence = matches!(then, Then::Fence { .. }) && always_has_work(command);
        let event = if is_own_fence { &raw mut made } else { ptr::null_mut() };
        let to = Enqueue { queue, blocking: blocks.into(), after: None, event };
        // SAFETY: the caller's conditions, and each event is made here.
        unsafe {
            self.while_acquired(to, attached, |to| self.translate(to, command))?;
            match then {
                Then::More => return Ok(None),
                Then::Return => return cl!(clFlush(queue)).map(|()| None),
                Then::Wait if blocks && !by_marker => return Ok(None),
                Then::Wait if !by_marker => return cl!(clFinish(queue)).map(|()| None),
                Then::Wait | Then::Fence { .. } => {}
            }
            if made.is_null() {
                cl!(clEnqueueMarkerWithWaitList(queue, 0, ptr::null(), &raw mut made))?;
            }
            let event = owned!(made, clReleaseEvent);
            cl!(clFlush(queue))?;
            match then {
                Then::Fence { .. } => Ok(Some(Arc::new(Event(event)))),
                _ => cl!(clWaitForEvents(1, &made)).map(|()| None),
            }
        }
    }

    /// A blocking write may return as soon as its source is free, so only a read can stand for a wait.
    fn read_should_block(&self, command: Command<'_>, then: Then) -> bool {
        let (dst, src, len) = match command {
            Command::Copy { dst, src, len } => (dst, src, len),
            Command::CopyRows { dst, src, width, rows } => (dst.0, src.0, width * rows),
            _ => return false,
        };
        let is_read = self.is_host_pointer(dst.kind) && !self.is_host_pointer(src.kind);
        is_read
            && match self.info.shares_ram {
                // Intel's CPU runtime gives a blocking read fewer threads, so only a short one gains.
                true => then == Then::Wait && len < 1 << 20,
                // NVIDIA's driver hands other reads into ordinary RAM to a thread, at several times the cost.
                false => dst.kind == Kind::Host && then != Then::Return,
            }
    }

    pub(super) unsafe fn translate(&self, to: Enqueue, command: Command<'_>) -> Result<()> {
        let ext = &self.extensions;
        // SAFETY: each arm passes on places, lengths and fences that the caller vouches for.
        unsafe {
            match command {
                Command::Marker => Ok(()),
                Command::Await(fence) => {
                    let after = Some(fence.downcast::<Event>().0.raw());
                    enqueue!(Enqueue { after, ..to }, clEnqueueBarrierWithWaitList())
                }
                Command::Helper { kernel, memory, values, groups } => {
                    self.launch_helper(to, kernel, memory, values, groups)
                }
                Command::Launch(call) => call.function::<Function>()?.launch(self, to, call),
                _ if places(command).into_iter().any(arm::is_import) => {
                    self.translate_for_arm(to, command)
                }
                Command::Copy { dst, src, len } if self.copies_bytewise(dst, src, len) => {
                    let body = len / 16 * 16;
                    self.copy(to.unwatched(), dst, src, body)?;
                    self.copy(to, dst.add(body), src.add(body), len - body)
                }
                Command::Copy { dst, src, len } => self.copy(to, dst, src, len),
                Command::CopyRows { dst, src, width, rows }
                    if self.info.quirks.confuses_square_rects
                        && rows > 1
                        && [dst.1, src.1] == [rows; 2] =>
                {
                    let (rows, last) = (rows - 1, (rows - 1) * rows);
                    self.translate(to.unwatched(), Command::CopyRows { dst, src, width, rows })?;
                    self.copy(to, dst.0.add(last), src.0.add(last), width)
                }
                Command::CopyRows { dst, src, width, rows } => {
                    let copied = copy_rows(to, dst, src, [width, rows, 1]);
                    if !is_invalid_value(&copied) {
                        return copied;
                    }
                    // NVIDIA's driver wants each row's whole pitch to lie within the buffer.
                    (0..rows).try_for_each(|row| {
                        let to = if row + 1 < rows { to.unwatched() } else { to };
                        self.copy(to, dst.0.add(row * dst.1), src.0.add(row * src.1), width)
                    })
                }
                Command::Fill { dst, len, pattern: pattern @ [_] }
                    if dst.kind != Kind::OpenCl && self.goes_bytewise(len) =>
                {
                    let body = len / 16 * 16;
                    self.fill(to.unwatched(), dst, body, pattern)?;
                    self.fill(to, dst.add(body), len - body, pattern)
                }
                Command::Fill { dst, len, pattern } => self.fill(to, dst, len, pattern),
                Command::CopyRuns { .. } => Err(Error::unsupported("OpenCL takes no list of runs")),
                Command::Unmap { at, address } if at.kind == Kind::OpenCl => {
                    buffer::unmap(to, at, address)
                }
                Command::Unmap { at, .. } => self.context()?.svm_readers.unmap(to, at),
                Command::Publish { at, len } => {
                    let blocking = cl_bool::from(self.info.quirks.refuses_early_unmaps);
                    let address = buffer::map(Enqueue { blocking, ..to }, at, len, CL_MAP_READ)?;
                    buffer::unmap(to, at, address)
                }
                Command::Migrate { at, len, to: side } => self.migrate(to, at, len, side),
                Command::Advise { at, len, advice: Advice::Raw(value) } => {
                    if !is_usm(at.kind) || ext.clEnqueueMemAdviseINTEL.is_none() {
                        return Err(Error::unsupported("only USM takes a vendor's advice"));
                    }
                    enqueue!(to, ext.clEnqueueMemAdviseINTEL(at.pointer(), len, value))
                }
                // The USM specification reserves a range of advice values, and defines none.
                Command::Advise { .. } => Ok(()),
            }
        }
    }

    /// Whether the driver would take a hundred times as long as for a length that is rounder.
    fn goes_bytewise(&self, len: usize) -> bool {
        // It runs an item for each byte, in groups whose size must divide the length.
        let groups_well = || ((len / 768).min(16)..=128).any(|group| len.is_multiple_of(group));
        self.info.quirks.slow_copies && len > 1536 && !groups_well()
    }

    fn copies_bytewise(&self, dst: Place, src: Place, len: usize) -> bool {
        // A buffer at an odd offset gets a plain `memcpy`.
        let odd = |place: Place| place.kind == Kind::OpenCl && !place.offset.is_multiple_of(16);
        self.goes_bytewise(len) && !odd(dst) && !odd(src)
    }

    unsafe fn copy(&self, to: Enqueue, dst: Place, src: Place, len: usize) -> Result<()> {
        let (ext, blocks, into, from) =
            (&self.extensions, to.blocking, dst.pointer(), src.pointer());
        // SAFETY: the caller vouches for both places.
        unsafe {
            match (dst.kind, src.kind) {
                (Kind::OpenCl, Kind::OpenCl) => enqueue!(
                    to,
                    clEnqueueCopyBuffer(mem(src), mem(dst), src.offset, dst.offset, len)
                ),
                (Kind::OpenCl, _) => {
                    enqueue!(to, clEnqueueWriteBuffer(mem(dst), blocks, dst.offset, len, from))
                }
                (_, Kind::OpenCl) => {
                    enqueue!(to, clEnqueueReadBuffer(mem(src), blocks, src.offset, len, into))
                }
                _ if self.is_device_usm(dst.kind) || self.is_device_usm(src.kind) => {
                    enqueue!(to, ext.clEnqueueMemcpyINTEL(blocks, into, from, len))
                }
                _ => enqueue!(to, clEnqueueSVMMemcpy(blocks, into, from, len)),
            }
        }
    }

    unsafe fn fill(&self, to: Enqueue, dst: Place, len: usize, pattern: &[u8]) -> Result<()> {
        let (ext, at, bytes, size) =
            (&self.extensions, dst.pointer(), pattern.as_ptr().cast(), pattern.len());
        // SAFETY: the caller vouches for the place, and the driver copies the pattern.
        unsafe {
            match dst.kind {
                Kind::OpenCl => {
                    enqueue!(to, clEnqueueFillBuffer(mem(dst), bytes, size, dst.offset, len))
                }
                kind if is_usm(kind) => {
                    enqueue!(to, ext.clEnqueueMemFillINTEL(at, bytes, size, len))
                }
                _ => enqueue!(to, clEnqueueSVMMemFill(at, bytes, size, len)),
            }
        }
    }

    unsafe fn migrate(&self, to: Enqueue, at: Place, len: usize, side: Side) -> Result<()> {
        let flags = if side == Side::Host { CL_MIGRATE_MEM_OBJECT_HOST } else { 0 };
        let (ext, pointer) = (&self.extensions, at.pointer::<c_void>().cast_const());
        // SAFETY: the caller vouches for the place.
        unsafe {
            match at.kind {
                Kind::OpenCl => enqueue!(to, clEnqueueMigrateMemObjects(1, &mem(at), flags)),
                Kind::SvmCoarse | Kind::SvmFine if self.migrates_svm => {
                    enqueue!(to, clEnqueueSVMMigrateMem(1, &pointer, &len, flags))
                }
                Kind::UsmShared if ext.clEnqueueMigrateMemINTEL.is_some() => {
                    // No flag means the device, yet the specification has drivers refuse it. Intel's
                    // CPU driver also refuses a part of an allocation. Either way, it is a hint.
                    let moved = enqueue!(to, ext.clEnqueueMigrateMemINTEL(pointer, len, flags));
                    if is_invalid_value(&moved) { Ok(()) } else { moved }
                }
                _ => Ok(()),
            }
        }
    }
}

fn is_invalid_value(outcome: &Result<()>) -> bool {
    matches!(outcome, Err(Error::Driver { cause, .. }) if cause.code == CL_INVALID_VALUE)
}

/// Each end is a place and its pitch. The conditions of `Driver::submit` apply.
unsafe fn copy_rows(
    to: Enqueue,
    dst: (Place, usize),
    src: (Place, usize),
    region: [usize; 3],
) -> Result<()> {
    // A host pointer is its own origin.
    let origin = |(place, pitch): (Place, usize)| match place.kind {
        Kind::OpenCl => [place.offset % pitch, place.offset / pitch, 0],
        _ => [0; 3],
    };
    let origins = [dst, src].map(origin);
    let ([at, from], size, wait) =
        (origins.each_ref().map(|it| it.as_ptr()), region.as_ptr(), to.blocking);
    // `dp` and `sp` are the two pitches.
    let ((dst, dp), (src, sp)) = (dst, src);
    let (into, out_of, host) =
        (mem(dst), mem(src), if dst.kind == Kind::OpenCl { src } else { dst }.pointer());
    // SAFETY: the caller's conditions.
    unsafe {
        match (dst.kind, src.kind) {
            (Kind::OpenCl, Kind::OpenCl) => {
                enqueue!(to, clEnqueueCopyBufferRect(out_of, into, from, at, size, sp, 0, dp, 0))
            }
            (Kind::OpenCl, _) => enqueue!(
                to,
                clEnqueueWriteBufferRect(into, wait, at, from, size, dp, 0, sp, 0, host)
            ),
            _ => enqueue!(
                to,
                clEnqueueReadBufferRect(out_of, wait, from, at, size, sp, 0, dp, 0, host)
            ),
        }
    }
}
