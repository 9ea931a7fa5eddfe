//! Loads whose items are converted on the way, while they are still in a core's own cache.

use std::{ops::Range, slice};

use super::{end::FileEnd, runs};
use crate::{
    Result,
    layout::{Layout, Role},
    ops::{Endpoint, direct, region::Region},
};

/// Turns items of `from` bytes into items of `to` bytes. Each size is 1, 2, 4 or 8.
#[derive(Clone, Copy)]
pub(crate) struct Conversion {
    pub(crate) from: usize,
    pub(crate) to: usize,
    /// Gets as many items as there is room for, with both aligned to their size. It must not panic.
    pub(crate) convert: fn(&[u8], &mut [u8]),
}

impl Conversion {
    /// Writes `range` of the converted bytes to `room`. The range may start or end within an item.
    pub(super) fn load(
        self,
        file: &FileEnd<'_>,
        layout: &Layout,
        range: Range<usize>,
        room: Region<'_>,
    ) -> Result<()> {
        let Self { from, to, .. } = self;
        let all = range.start / to..range.end.div_ceil(to);
        let step = all.len().min(file.gathering().buffer / from);
        let buffer = Endpoint::temporary(step * from, ())?;
        for first in all.clone().step_by(step) {
            let items = first..all.end.min(first + step);
            let (window, _) = layout.whole().part(items.start * from..items.end * from);
            let input = buffer.own_region().slice(0..window.len());
            runs::transfer(file, &window.packing(Role::Dst), (input, Role::Dst))?;
            let whole = items.start * to..items.end * to;
            let wanted = whole.start.max(range.start)..whole.end.min(range.end);
            let target = room.slice(wanted.start - range.start..wanted.end - range.start);
            if wanted == whole && target.place.address().is_multiple_of(to) {
                self.apply(input, target);
                continue;
            }
            let output = Endpoint::temporary(whole.len(), ())?;
            self.apply(input, output.own_region());
            let part = wanted.start - whole.start..wanted.end - whole.start;
            direct::copy_run([target, output.own_region().slice(part)]);
        }
        Ok(())
    }

    fn apply(self, input: Region<'_>, output: Region<'_>) {
        // SAFETY: the input has just been loaded, into a buffer of its own.
        let input = unsafe { slice::from_raw_parts(input.pointer(), input.len()) };
        // SAFETY: the region is this thread's to write.
        (self.convert)(input, unsafe { slice::from_raw_parts_mut(output.pointer(), output.len()) });
    }
}
