//! Transfers as real programs make them: each buffer used once, with busy cores or after a pause.

mod blocking;
mod queued;

use std::time::Duration;

use clap::ValueEnum;
use memdom::{Kind, testing::Condition};

use crate::measure::Bench;
use blocking::Buffers;

const KINDS: [Kind; 4] = [Kind::Cuda, Kind::OpenCl, Kind::SvmCoarse, Kind::Host];
/// About the sizes of an image, a video frame and two batches of images.
const SIZES: [usize; 4] = [1_300_000, 6_200_000, 25_000_000, 154_000_000];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Row {
    /// A spinning thread on every core.
    Busy,
    /// 5 ms of sleep before each call.
    Paused,
    /// 600 KB at a time, with nothing between the calls.
    BackToBack,
    /// The CPU time of one transfer of `--mib`.
    Cpu,
    /// 1,000 queued transfers for each GiB of `--mib`, each with a handle of its own.
    Queue,
    /// A CPU quota of two cores.
    Quota,
    /// Eight processes at once.
    Processes,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Read,
    Write,
}

impl Direction {
    fn name(self) -> &'static str {
        if self == Self::Read { "read" } else { "write" }
    }
}

impl Row {
    fn name(self) -> String {
        self.to_possible_value().unwrap().get_name().to_owned()
    }

    fn condition(self, bench: &Bench) -> Condition {
        bench.options.condition.unwrap_or(match self {
            Self::Busy => Condition::Busy,
            Self::Paused => Condition::Paused(5),
            Self::Quota => Condition::Quota(2),
            Self::Processes => Condition::Processes(8),
            Self::BackToBack | Self::Cpu | Self::Queue => Condition::Idle,
        })
    }

    fn sizes(self, bench: &Bench, direction: Direction) -> Vec<usize> {
        let options = &bench.options;
        match self {
            Self::Queue => Vec::new(),
            _ if !options.selects(direction.name()) => Vec::new(),
            // Reads after a pause have no target, so they run only when they are named.
            Self::Paused if direction == Direction::Read && options.operations.is_empty() => vec![],
            _ if !options.sizes.is_empty() => options.sizes.clone(),
            Self::Busy => SIZES.to_vec(),
            Self::Paused => SIZES[..3].to_vec(),
            Self::Quota | Self::Processes => vec![SIZES[0], SIZES[2]],
            Self::BackToBack => vec![600_000],
            Self::Cpu => vec![bench.large()],
        }
    }

    /// How long one case takes.
    fn duration(self, bench: &Bench) -> Duration {
        Duration::from_millis(bench.options.millis).mul_f64(match self {
            Self::Busy | Self::Paused => 1.25,
            Self::Quota | Self::Cpu | Self::Queue => 1.0,
            Self::BackToBack | Self::Processes => 0.5,
        })
    }
}

pub fn run(bench: &mut Bench) {
    let named = bench.options.rows.clone();
    let rows = if named.is_empty() { Row::value_variants() } else { &named };
    let (elsewhere, here): (Vec<Row>, Vec<Row>) =
        rows.iter().partition(|row| row.condition(bench).needs_children());
    if !here.is_empty() {
        in_this_process(bench, &here);
    }
    for row in elsewhere {
        let mut arguments = bench.shared_arguments();
        arguments.extend(["real".into(), "--rows".into(), row.name().into()]);
        bench.in_children(row.condition(bench), arguments, false);
    }
}

fn in_this_process(bench: &mut Bench, rows: &[Row]) {
    // Reads come first, while the domain's memory still holds the data that it was given.
    let mut cases = Vec::new();
    for direction in [Direction::Read, Direction::Write] {
        for &row in rows {
            cases.extend(row.sizes(bench, direction).into_iter().map(|len| (row, direction, len)));
        }
    }
    // Processes share the caches, so they also share the size of the rotation.
    let rotation = bench.large() / rows[0].condition(bench).processes();
    let total = cases.iter().map(|case| case.2).fold(rotation, usize::max);
    let (mut out, mut was_busy) = (Vec::new(), false);
    for domain in bench.gpu_domains(&KINDS) {
        if !cases.is_empty() {
            let mut buffers = Buffers::new(bench, &domain, total, &mut out, cases[0].1);
            for &(row, direction, len) in &cases {
                if std::mem::replace(&mut was_busy, row == Row::Busy) && !was_busy {
                    // The library takes this long to trust the cores again.
                    std::thread::sleep(Duration::from_millis(250));
                }
                buffers.compare(bench, row, direction, len);
            }
        }
        domain.trim();
        if rows.contains(&Row::Queue) {
            queued::compare(bench, &domain);
            domain.trim();
        }
    }
}
