//! Transfers between a file and memory: many threads read or write, straight to or from the
//! memory or the ring.

mod checked;
#[cfg(target_os = "linux")]
mod cold;
mod convert;
#[cfg(unix)]
mod descriptor;
mod end;
#[cfg(unix)]
mod identity;
mod positional;
mod runs;
mod sync;
#[cfg(target_os = "linux")]
mod unbuffered;

use std::{borrow::Borrow, fs::File, ops::Range, sync::OnceLock};

pub(crate) use checked::{CheckedFile, OwnedFile};
pub(crate) use convert::Conversion;
use end::FileEnd;
pub(crate) use sync::FileSync;

use super::{
    Cleared, Endpoint, Label, Route, Work,
    direct::{self, DirectTransfer},
    mapped,
    region::Region,
    staged::{Pipeline, StagedTransfer},
};
use crate::{
    Domain, Result,
    access::{Access, Claims},
    cpu::copiers,
    device::Ring,
    driver::MapMode,
    layout::{Layout, Role},
};

/// Every load and store, of any shape, as one operation.
pub(crate) struct FileTransfer<F> {
    operation: &'static str,
    /// The role of the memory: `Dst` for a load.
    role: Role,
    memory: Endpoint<'static>,
    layout: Layout,
    file: F,
    /// Where the layout's offsets in the file count from.
    position: u64,
    /// The user opened the file with `O_DIRECT`.
    is_direct: bool,
    /// With the layout of the items as the file has them. `layout` is then flat.
    conversion: Option<Box<(Conversion, Layout)>>,
}

impl<'f> FileTransfer<CheckedFile<'f>> {
    /// The layout must lie within the memory.
    #[inline]
    pub(crate) fn new(
        operation: &'static str,
        memory: Endpoint<'static>,
        (file, position): (CheckedFile<'f>, u64),
        layout: Layout,
    ) -> Self {
        let (role, is_direct) = (file.memory_role(), file.is_direct());
        assert!(memory.fits(&layout, role));
        Self { operation, role, memory, layout, file, position, is_direct, conversion: None }
    }

    /// A load of the whole items that `layout` names in the file, to lie end to end in the memory.
    pub(crate) fn converting(
        memory: Endpoint<'static>,
        file: (CheckedFile<'f>, u64),
        layout: Layout,
        conversion: Conversion,
    ) -> Self {
        assert!(file.0.memory_role() == Role::Dst);
        let converted = Layout::Flat(layout.bytes() / conversion.from * conversion.to);
        let conversion = Some(Box::new((conversion, layout)));
        Self { conversion, ..Self::new("load", memory, file, converted) }
    }

    /// The same transfer, able to outlive the user's `File`.
    #[inline]
    pub(crate) fn into_owned(self) -> Result<FileTransfer<OwnedFile>> {
        let file = self.file.to_owned().map_err(|error| self.with_site(error))?;
        let Self { operation, role, memory, layout, position, is_direct, conversion, .. } = self;
        Ok(FileTransfer { operation, role, memory, layout, file, position, is_direct, conversion })
    }
}

impl<F: Borrow<File> + Sync> FileTransfer<F> {
    pub(crate) fn file(&self) -> &F {
        &self.file
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.layout.bytes() == 0
    }

    fn layout_in_file(&self) -> &Layout {
        self.conversion.as_ref().map_or(&self.layout, |conversion| &conversion.1)
    }

    /// Call this only when the transfer is about to run, since it looks at the page cache.
    fn file_end(&self) -> FileEnd<'_> {
        let end = FileEnd::new(self.file.borrow(), self.position, self.is_direct);
        if self.role == Role::Dst { end.for_load(self.layout_in_file()) } else { end }
    }

    /// The length of a flat copy that takes a core as long.
    fn cost(&self) -> usize {
        runs::cost(self.layout_in_file(), self.role.other()).max(self.layout.bytes())
    }

    /// Moves one range of the packed order. `memory` is resident. If `is_packed`, it holds just
    /// that range, and otherwise it is the transfer's own.
    fn move_piece(
        &self,
        file: &FileEnd<'_>,
        range: Range<usize>,
        (memory, is_packed): (Region<'_>, bool),
    ) -> Result<()> {
        let (mut window, _) = self.layout.whole().part(range.clone());
        window.packed = is_packed.then_some(self.role);
        let span = window.span(self.role);
        let base = memory.slice(0..span.end).pointer();
        // SAFETY: the window lies within the region. Its bytes there are this thread's to write
        // for a load, and to read for a store.
        unsafe {
            match (self.role, self.conversion.as_deref()) {
                (Role::Src, _) => runs::store(file, &window, base),
                (Role::Dst, None) => runs::load(file, &window, base),
                (Role::Dst, Some((conversion, layout))) => {
                    conversion.load((file, layout), range, base.add(span.start))
                }
            }
        }
    }

    /// Writes to one file take its lock in turn, so more threads would only queue up.
    fn is_parallel(&self) -> bool {
        self.role == Role::Dst
    }

    /// Whether a system call can take the memory itself.
    fn is_within_reach(&self) -> bool {
        let memory = self.memory.location();
        memory.is_resident() || memory.maps_freely()
    }

    /// Whether one driver call takes less time than a map or a pipeline would.
    fn is_small(&self) -> bool {
        let memory = self.memory.location();
        let tuning = &memory.device.tuning;
        let below = match tuning.shares_ram {
            true if memory.maps_freely() => tuning.map_cost(),
            // With no link to keep busy, a pipeline only bounds the memory.
            true => tuning.bounce,
            false => tuning.stage_from,
        };
        !memory.is_resident() && self.cost() < below
    }

    /// The transfer by way of pinned memory.
    fn by_cores<'a>(&'a self, cleared: Cleared<'a>) -> StagedTransfer<'a> {
        let file = self.file_end();
        StagedTransfer {
            memory: (self.memory.region(cleared), self.role),
            window: self.layout.whole(),
            piece: file.piece(),
            move_piece: Box::new(move |range, room| self.move_piece(&file, range, (room, true))),
            cost: self.cost(),
            is_parallel: self.is_parallel(),
            written_on_host: 0..0,
        }
    }

    /// `memory` is resident.
    fn in_place(&self, memory: Region<'_>) -> Result<()> {
        let (len, cost, file) = (self.layout.bytes(), self.cost(), self.file_end());
        let tuning = &self.memory.location().device.tuning;
        if !self.is_parallel() || cost < file.piece().unwrap_or(tuning.parallel_from) {
            return self.move_piece(&file, 0..len, (memory, false));
        }
        let flat = file.piece().unwrap_or_else(|| direct::piece_for(cost, tuning));
        let failure = OnceLock::new();
        let threads = file.piece().map_or_else(|| tuning.threads_for(cost), |_| copiers::threads());
        copiers::for_each_piece(threads, len, self.layout.whole().piece(flat, cost), |range| {
            if failure.get().is_none() {
                _ = self
                    .move_piece(&file, range, (memory, false))
                    .map_err(|error| failure.set(error));
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

impl<F: Borrow<File> + Sync> Work for FileTransfer<F> {
    fn label(&self) -> Option<Label<'_>> {
        let (operation, bytes) = (self.operation, self.layout.bytes());
        Some(Label { operation, domain: self.memory.domain()?, bytes })
    }

    fn claims(&self) -> Claims<'_> {
        let access = if self.role == Role::Dst { Access::Overwrite } else { Access::Read };
        self.memory.claim((&self.layout, self.role), access).into_iter().collect()
    }

    fn is_external(&self) -> bool {
        self.role == Role::Src
    }

    fn route(&self) -> Route {
        match self.is_within_reach() {
            _ if self.is_small() => Route::Native,
            true => Route::Direct,
            false => Route::Staged,
        }
    }

    /// Stores stay out, since those to one place in a file must not overtake one another.
    fn staged<'a>(
        &'a self,
        cleared: Cleared<'a>,
        has_company: bool,
    ) -> Option<(&'a Domain, StagedTransfer<'a>)> {
        let (domain, is_load) = (self.memory.domain()?, self.role == Role::Dst);
        (is_load && !self.is_within_reach() && (has_company || !self.is_small()))
            .then(|| (domain, self.by_cores(cleared)))
    }

    fn direct<'a>(&'a self, cleared: Cleared<'a>) -> Option<DirectTransfer<'a>> {
        let memory = Some(self.memory.region(cleared))
            .filter(|it| self.role == Role::Dst && it.is_resident())?;
        let (first, span, file) =
            (memory.place.address(), self.layout.span(Role::Dst), self.file_end());
        Some(DirectTransfer {
            window: self.layout.whole(),
            cost: self.cost(),
            spans: [first + span.start..first + span.end, 0..0],
            piece: file.piece(),
            move_piece: Box::new(move |range| {
                if let Some(start) = self.layout.dense(Role::Dst) {
                    direct::touch(memory.skip(start).slice(range.clone()));
                }
                self.move_piece(&file, range, (memory, false))
            }),
            tuning: &memory.device.tuning,
        })
    }

    fn run(&self, cleared: Cleared<'_>) -> Result<()> {
        if let Some(outcome) =
            self.is_small().then(|| self.by_cores(cleared).in_one_chunk()).flatten()
        {
            return outcome;
        }
        let memory = self.memory.region(cleared);
        if !self.is_within_reach() {
            return Pipeline::run(self.by_cores(cleared), Ring::pinned(memory.device));
        }
        let mode = match self.role {
            Role::Src => MapMode::Read,
            Role::Dst if self.layout.dense(Role::Dst).is_some() => MapMode::Overwrite,
            Role::Dst => MapMode::Modify,
        };
        let wanted = (memory, self.layout.span(self.role), mode);
        mapped::with_maps([wanted], |[memory]| self.in_place(memory))
    }
}
