//! Transfers between a file and memory: many threads read or write, straight to or from the
//! memory or the ring.

mod checked;
#[cfg(target_os = "linux")]
mod cold;
mod convert;
#[cfg_attr(not(unix), path = "handle.rs")]
mod descriptor;
mod end;
mod positional;
mod runs;
mod sync;
#[cfg(target_os = "linux")]
mod unbuffered;

use std::{borrow::Borrow, fs::File, ops::Range};

pub(crate) use checked::CheckedFile;
pub(crate) use convert::Conversion;
use descriptor::Descriptor;
use end::FileEnd;
pub(crate) use sync::FileSync;

use super::{
    Cleared, Endpoint, Label, Route, Work, direct, mapped,
    pipeline::{self, Pace, Pipelined},
    region::{Region, Span},
};
use crate::{
    Error, Result,
    access::{Access, Claims},
    device::Ring,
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
    pub(crate) fn new(
        operation: &'static str,
        memory: Endpoint<'static>,
        (file, position): (CheckedFile<'f>, u64),
        layout: Layout,
    ) -> Self {
        let (role, is_direct) = (file.memory_role, file.is_direct);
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
        assert!(file.0.memory_role == Role::Dst);
        let converted = Layout::Flat(layout.bytes() / conversion.from * conversion.to);
        let conversion = Some(Box::new((conversion, layout)));
        Self { conversion, ..Self::new("load", memory, file, converted) }
    }

    /// The same transfer, able to outlive the user's `File`.
    pub(crate) fn into_owned(self) -> Result<FileTransfer<Descriptor>> {
        let file =
            Descriptor::of(self.file.file).map_err(|error| self.with_site(Error::io(error)))?;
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

    /// The transfer in pieces: in place if `memory` is resident, and otherwise through pinned memory.
    /// To [touch](direct::touch) the memory first is right only if it cannot be a map of the file.
    fn in_pieces<'a>(&'a self, memory: Region<'a>, touches: bool) -> Pipelined<'a> {
        let (file, role, window) = (self.file_end(), self.role, self.layout.whole());
        let tuning = &self.memory.location().device.tuning;
        let pace = match role {
            // Writes to one file take its lock in turn.
            Role::Src => Pace::Serial(file.piece().unwrap_or(tuning.piece)),
            Role::Dst => file.piece().map_or(Pace::Memory, Pace::Disk),
        };
        let move_piece = move |range: Range<usize>, room: Option<Region<'_>>| {
            let (mut window, _) = self.layout.whole().part(range.clone());
            window.packed = room.map(|_| role);
            let memory = room.unwrap_or(memory);
            if touches && window.dense(role).is_some() {
                direct::touch(memory.slice(window.span(role)));
            }
            match self.conversion.as_deref() {
                Some((it, layout)) => {
                    it.load(&file, layout, range, memory.slice(window.span(role)))
                }
                None => runs::transfer(&file, &window, (memory, role)),
            }
        };
        Pipelined {
            device_end: (!memory.is_resident()).then_some((memory, role)),
            move_piece: Box::new(move_piece),
            spans: role.pair(memory.span(&window, role), Span::default()),
            cost: self.cost(),
            window,
            pace,
            tuning,
        }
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
    fn pipelined<'a>(&'a self, cleared: Cleared<'a>, has_company: bool) -> Option<Pipelined<'a>> {
        let memory = self.memory.region(cleared);
        let gains = has_company || !(memory.is_resident() || self.is_small());
        (self.role == Role::Dst && gains && !memory.maps_freely())
            .then(|| self.in_pieces(memory, memory.is_resident()))
    }

    fn run(&self, cleared: Cleared<'_>) -> Result<()> {
        let memory = self.memory.region(cleared);
        if self.is_small()
            && let Some(outcome) = self.in_pieces(memory, false).in_one_chunk()
        {
            return outcome;
        }
        if !self.is_within_reach() {
            return pipeline::run(self.in_pieces(memory, false), Ring::pinned(memory.device));
        }
        mapped::with_maps([(memory, self.role)], &self.layout.whole(), |[memory]| {
            let transfer = self.in_pieces(memory, false);
            match transfer.pace {
                Pace::Memory if transfer.cost >= transfer.tuning.parallel_from => {
                    pipeline::run(transfer, None)
                }
                Pace::Disk(request) if transfer.cost >= request => pipeline::run(transfer, None),
                _ => (transfer.move_piece)(0..self.layout.bytes(), None),
            }
        })
    }
}
