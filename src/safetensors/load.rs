//! Loading: give each tensor its memory, queue its reads, and go on to the next without waiting.
#![forbid(unsafe_code)]

use std::{collections::BTreeMap, fs::File, sync::Arc};

use super::{
    Checkpoint, Progress, Tensor, TensorInfo,
    backlog::{Backlog, STEP, Transfer},
    convert, types,
};
use crate::{Domain, Error, Kind, MemoryHandle, Result, Strided, cpu::pages};

/// Enough work to keep the link busy during an allocation that takes a few milliseconds.
const STEPS_AHEAD: usize = 8;

impl Checkpoint {
    /// Loads every tensor into memory of its own in `domain`. A load that fails frees what it took.
    pub fn load(&self, domain: &Domain) -> Result<BTreeMap<String, Tensor>> {
        self.load_with(|tensor| {
            domain.create(tensor.bytes).map(Some).map_err(|error| tensor.blame(error))
        })
    }

    /// Loads each tensor into the handle that `place` gives it, or skips it for `None`.
    ///
    /// `place` runs on this thread, in the order of [`Checkpoint::tensors`], while earlier tensors
    /// are on their way. A handle may be of any domain, and must have exactly the tensor's `bytes`.
    /// However the call ends, nothing is written after it.
    pub fn load_with<E: From<Error>>(
        &self,
        place: impl FnMut(&TensorInfo) -> Result<Option<MemoryHandle>, E>,
    ) -> Result<BTreeMap<String, Tensor>, E> {
        self.load_with_progress(place, |_| Ok(()))
    }

    /// As [`Checkpoint::load_with`], and calls `progress` on this thread: first, last, and after
    /// about every 32 MiB.
    ///
    /// An error from either closure cancels the load. The call then waits only for what is already
    /// queued, which is less than 300 MiB of the file, and returns that error.
    pub fn load_with_progress<E: From<Error>>(
        &self,
        mut place: impl FnMut(&TensorInfo) -> Result<Option<MemoryHandle>, E>,
        mut progress: impl FnMut(Progress) -> Result<(), E>,
    ) -> Result<BTreeMap<String, Tensor>, E> {
        let total = self.tensors().map(|tensor| tensor.bytes as u64).sum();
        let (mut loaded, mut backlog) =
            (BTreeMap::new(), Backlog::new(total, STEPS_AHEAD, &mut progress)?);
        for tensors in self.tensors.chunk_by(|a, b| Arc::ptr_eq(&a.shard, &b.shard)) {
            let shard = &tensors[0].shard;
            let file = shard.file().map_err(|error| error.in_file(&shard.path).during("load"))?;
            for info in tensors {
                let Some(handle) = place(info)? else {
                    backlog.skip(info.bytes);
                    continue;
                };
                // The map owns the handle from here, so that it outlasts the backlog on an error.
                let tensor = Tensor::new(handle, info.dtype, &info.shape);
                let handle = &mut loaded.entry(info.name.clone()).or_insert(tensor).handle;
                queue_reads(info, &file, handle, &mut backlog)?;
            }
        }
        backlog.finish()?;
        Ok(loaded)
    }
}

/// Queues the reads of one tensor, which fill its handle from start to end.
fn queue_reads<'a, E: From<Error>>(
    info: &'a TensorInfo,
    file: &File,
    handle: &mut MemoryHandle,
    backlog: &mut Backlog<'a, E>,
) -> Result<(), E> {
    let plan = || {
        if handle.len() != info.bytes {
            let (needs, has) = (info.bytes, handle.len());
            return Err(Error::invalid(format!("it has {needs} bytes, and its handle {has}")));
        }
        Ok((convert::between(info.stored, types::from_dlpack(info.dtype)?)?, info.runs()?))
    };
    let (conversion, runs) = plan().map_err(|error| info.blame(error).during("load"))?;
    let (domain, mut filled) = (handle.domain().clone(), 0);
    if domain.kind() == Kind::Host {
        // A framework's new tensor is untouched, and small pages would each cost a fault.
        pages::prefer_huge_pages(handle.piece().place(0).address(), handle.len());
    }
    for_each_rect(runs.start, runs.width, &runs.axes, &mut |start, [width, rows], pitch| {
        let bytes = conversion.map_or(width * rows, |items| width * rows / items.from * items.to);
        let (extent, offset) = ([width, rows, 1], filled);
        let from = (file, Strided { offset: start, row_pitch: pitch, slice_pitch: 0 });
        let transfer =
            Transfer { file: info.file(), tensor: &info.name, bytes, span: pitch * rows };
        filled += bytes;
        backlog.push(&domain, transfer, |queue| match conversion {
            Some(items) => queue.load_converted(handle, offset, from, extent, items),
            None => {
                queue.load_rect(handle, Strided { offset, ..Strided::packed(extent) }, from, extent)
            }
        })
    })
}

/// Cuts runs into rects that each span one step of the file at most. `each` gets the start of one,
/// its width and rows, and its pitch.
fn for_each_rect<E>(
    start: usize,
    width: usize,
    axes: &[(usize, usize)],
    each: &mut impl FnMut(usize, [usize; 2], usize) -> Result<(), E>,
) -> Result<(), E> {
    match *axes {
        [] => (0..width).step_by(STEP).try_for_each(|at| {
            let len = STEP.min(width - at);
            each(start + at, [len, 1], len)
        }),
        [(rows, pitch)] if pitch <= STEP => (0..rows).step_by(STEP / pitch).try_for_each(|at| {
            each(start + at * pitch, [width, (STEP / pitch).min(rows - at)], pitch)
        }),
        [ref inner @ .., (count, pitch)] => {
            (0..count).try_for_each(|at| for_each_rect(start + at * pitch, width, inner, each))
        }
    }
}
