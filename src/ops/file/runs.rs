//! Moves the runs of a layout between a file and RAM. Short neighbours share a system call.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::end::{FileEnd, Gathering};
use crate::{
    Result,
    layout::{Layout, Role, Window},
    ops::{Endpoint, direct, region::Region},
};

/// Bounds the list of one call's runs, which may overlap in the file.
const MAX_RUNS: usize = 1 << 14;

#[derive(Clone, Copy)]
struct Run {
    in_file: usize,
    in_memory: usize,
    len: usize,
}

/// The length of a flat transfer that takes a core as long. `file` is the role of the file.
pub(super) fn cost(layout: &Layout, file: Role) -> usize {
    let calls = layout.runs().saturating_mul(Gathering::cached().call_cost);
    let gathered = layout.bytes().saturating_add(calls).min(layout.span(file).len());
    gathered.max(layout.whole().cost())
}

/// Gives `each` the runs that share a call, with their range in the file, up to its first error.
/// A read may span the gaps between its runs. A write never does.
fn for_each_call(
    window: &Window<'_>,
    (file, gathering): (Role, Gathering),
    mut each: impl FnMut(Range<usize>, &[Run]) -> Result<()>,
) -> Result<()> {
    let run_at = |at: [usize; 2], len| Run {
        in_file: at[file as usize],
        in_memory: at[file.other() as usize],
        len,
    };
    if let Some(run) = window.as_run().map(|at| run_at(at, window.len())) {
        return each(run.in_file..run.in_file + run.len, &[run]);
    }
    let (mut runs, mut span, mut outcome) = (Vec::<Run>::new(), 0..0, Ok(()));
    window.for_each_run(|at, len| {
        let run = run_at(at, len);
        let own = run.in_file..run.in_file + len;
        let joined = span.start.min(own.start)..span.end.max(own.end);
        let growth = joined.len() - span.len();
        let joins = runs.first().is_some_and(|first| {
            first.len.max(len).max(growth) <= gathering.call_cost
                && (file == Role::Src || growth == len)
                && joined.len() <= gathering.buffer
                && runs.len() < MAX_RUNS
        });
        if !joins && !runs.is_empty() {
            if outcome.is_ok() {
                outcome = each(span.clone(), &runs);
            }
            runs.clear();
        }
        span = if joins { joined } else { own };
        runs.push(run);
    });
    outcome.and_then(|()| each(span, &runs))
}

/// Loads or stores a window. `memory` is resident, and is the end that has `role`.
pub(super) fn transfer(
    file: &FileEnd<'_>,
    window: &Window<'_>,
    (memory, role): (Region<'_>, Role),
) -> Result<()> {
    let in_memory = |run: &Run| memory.slice(run.in_memory..run.in_memory + run.len);
    let mut buffer = None;
    for_each_call(window, (role.other(), file.gathering()), |span, runs| {
        let buffer = match (runs, &mut buffer) {
            ([run], _) if role == Role::Dst => return file.read(run.in_file, in_memory(run)),
            ([run], _) => return file.write(run.in_file, in_memory(run)),
            (_, Some(buffer)) => buffer,
            (_, none) => none.insert(Endpoint::temporary(file.gathering().buffer, ())?),
        };
        let gathered = buffer.own_region().slice(0..span.len());
        let copy_runs = || {
            for run in runs {
                let at = run.in_file - span.start;
                direct::copy_run(role.pair(in_memory(run), gathered.slice(at..at + run.len)));
            }
        };
        if role == Role::Dst {
            return file.read(span.start, gathered).map(|()| copy_runs());
        }
        copy_runs();
        file.write(span.start, gathered)
    })
}
