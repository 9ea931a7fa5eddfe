//! Timing, and the table of results.

use std::{
    ffi::OsString,
    fs::File,
    io::Write,
    sync::Arc,
    time::{Duration, Instant},
};

use memdom::{
    Domain, Kind,
    testing::{Condition, Sandbox},
};
use rayon::prelude::*;

use crate::Options;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

#[derive(Clone, Copy)]
pub enum Target {
    None,
    /// At least this many times as fast as the baseline.
    Times(f64),
    /// At most this many nanoseconds slower.
    WithinNanos(f64),
    /// At most this many seconds.
    AtMost(f64),
}

pub struct Bench {
    pub options: Options,
    pub suite: &'static str,
    pub tuning: String,
    pub threads: Option<usize>,
    /// For children. Khronos's ICD loader cuts this variable short in place when it loads.
    pub icd_files: Option<OsString>,
    pub rows: usize,
    random: Arc<Vec<u8>>,
}

impl Bench {
    pub fn new(options: Options) -> Self {
        let icd_files = std::env::var_os("OCL_ICD_FILENAMES");
        Self {
            options,
            suite: "",
            tuning: String::new(),
            threads: None,
            icd_files,
            rows: 0,
            random: Arc::default(),
        }
    }

    pub fn retune(&mut self, tuning: &str, threads: Option<usize>) {
        (self.tuning, self.threads) = (tuning.to_owned(), threads);
        memdom::set_max_threads(threads);
    }

    pub fn run(&mut self, name: &'static str, suite: fn(&mut Bench)) {
        (self.suite, self.rows) = (name, 0);
        let cap = self.threads.map(|count| format!(" threads={count}")).unwrap_or_default();
        println!("## {name} {}{cap}", self.tuning);
        suite(self);
        if self.rows == 0 {
            println!("not run: no domain here is of the kind that it needs");
        }
        Domain::all().iter().for_each(Domain::trim);
    }

    /// The size of a large transfer on a GPU.
    pub fn large(&self) -> usize {
        self.options.mib * MIB
    }

    /// At least `len` random bytes in an ordinary `Vec`.
    pub fn random(&mut self, len: usize) -> Arc<Vec<u8>> {
        if self.random.len() < len {
            let mut bytes = vec![0; len];
            let fill = |(seed, chunk)| fastrand::Rng::with_seed(seed as u64).fill(chunk);
            bytes.par_chunks_mut(2 * MIB).enumerate().for_each(fill);
            self.random = Arc::new(bytes);
        }
        self.random.clone()
    }

    /// The chosen domains of these kinds, with the chosen thresholds.
    pub fn domains(&self, kinds: &[Kind]) -> Vec<Domain> {
        let names = &self.options.domains;
        let chosen = |domain: &Domain| {
            names.is_empty()
                || names.iter().any(|name| Domain::open(name).is_ok_and(|d| d == *domain))
        };
        let all = Domain::all()
            .into_iter()
            .filter(|domain| kinds.contains(&domain.kind()) && chosen(domain));
        all.map(|domain| Self::tuned(domain, &self.tuning)).collect()
    }

    /// Those on a GPU, and any that were named.
    pub fn gpu_domains(&self, kinds: &[Kind]) -> Vec<Domain> {
        let wanted =
            |domain: &Domain| domain.report().capabilities.gpu || !self.options.domains.is_empty();
        self.domains(kinds).into_iter().filter(wanted).collect()
    }

    pub fn tuned(domain: Domain, settings: &str) -> Domain {
        if settings.is_empty() {
            return domain;
        }
        let sandbox = Sandbox::new(&domain).tune(|tuning| {
            for (name, value) in settings.split(',').filter_map(|setting| setting.split_once('=')) {
                if name == "shares_ram" {
                    tuning.shares_ram = value.parse().unwrap();
                    continue;
                }
                let unit = if value.ends_with('M') {
                    MIB
                } else if value.ends_with('K') {
                    KIB
                } else {
                    1
                };
                *match name {
                    "parallel_from" => &mut tuning.parallel_from,
                    "streaming_from" => &mut tuning.streaming_from,
                    "streaming_out_from" => &mut tuning.streaming_out_from,
                    "map_from" => &mut tuning.map_from,
                    "stage_from" => &mut tuning.stage_from,
                    "kernel_from" => &mut tuning.kernel_from,
                    "piece" => &mut tuning.piece,
                    "share" => &mut tuning.share,
                    "ring" => &mut tuning.ring,
                    "shared_from" => &mut tuning.shared_from,
                    "shared_chunk" => &mut tuning.shared_chunk,
                    "bounce" => &mut tuning.bounce,
                    "smallest_chunk" => &mut tuning.smallest_chunk,
                    "largest_chunk" => &mut tuning.largest_chunk,
                    "fillers" => &mut tuning.fillers,
                    "drainers" => &mut tuning.drainers,
                    "long_run" => &mut tuning.long_run,
                    "few_runs" => &mut tuning.few_runs,
                    "small_up_to" => &mut tuning.small_up_to,
                    "slab_page" => &mut tuning.slab_page,
                    "detach_up_to" => &mut tuning.detach_up_to,
                    other => panic!("{other} is not a threshold"),
                } = value.trim_end_matches(['K', 'M']).parse::<usize>().unwrap() * unit;
            }
        });
        sandbox.open()
    }

    /// The median seconds of one call of each contender. They take turns, after a warm-up.
    pub fn race<const N: usize>(&self, contenders: [&mut dyn FnMut(); N]) -> [f64; N] {
        self.race_after(0, contenders)
    }

    /// As [`Bench::race`], for contenders in different contexts of one card. The card takes longer
    /// to switch between those than a short call does, so the first call of each turn is not timed.
    pub fn race_across_contexts<const N: usize>(
        &self,
        contenders: [&mut dyn FnMut(); N],
    ) -> [f64; N] {
        self.race_after(1, contenders)
    }

    fn race_after<const N: usize>(
        &self,
        untimed: usize,
        mut contenders: [&mut dyn FnMut(); N],
    ) -> [f64; N] {
        // Quick calls are timed in batches, so that the clock does not count.
        let batches = contenders.each_mut().map(|call| {
            call();
            let mut batch = 1;
            while time(batch, call) * (batch as f64) < 50e-6 {
                batch *= 4;
            }
            batch
        });
        let (start, mut samples) = (Instant::now(), [const { Vec::new() }; N]);
        while samples[0].len() < 3 || start.elapsed() < Duration::from_millis(self.options.millis) {
            for ((call, samples), batch) in contenders.iter_mut().zip(&mut samples).zip(batches) {
                (0..untimed).for_each(|_| call());
                samples.push(time(batch, call));
            }
        }
        samples.map(median)
    }

    /// Prints a comparison. With `bytes`, times are shown as speeds too.
    pub fn row(
        &mut self,
        what: &str,
        bytes: usize,
        ours: f64,
        (peer, theirs): (&str, f64),
        target: Target,
    ) {
        let verdict = |met: bool| if met { "met" } else { "MISSED" };
        let target = match target {
            Target::None => String::new(),
            Target::Times(times) => format!("target {times}x: {}", verdict(theirs / ours >= times)),
            Target::AtMost(most) => {
                format!("floor {}: {}", show(0, most).trim(), verdict(ours <= most))
            }
            Target::WithinNanos(nanos) => {
                format!("target +{nanos} ns: {}", verdict(ours <= theirs + nanos * 1e-9))
            }
        };
        let ratio = theirs / ours;
        println!(
            "{what:<44} {} | {peer:<18} {} | {ratio:6.2}x {target}",
            show(bytes, ours),
            show(bytes, theirs)
        );
        self.record(serde_json::json!({
            "suite": self.suite, "what": what, "bytes": bytes, "seconds": ours, "peer": peer, "peer_seconds": theirs,
        }));
    }

    /// Prints a figure that is not a comparison of times.
    pub fn note(&mut self, what: &str, figure: &str) {
        println!("{what:<44} {figure}");
        self.record(serde_json::json!({ "suite": self.suite, "what": what, "figure": figure }));
    }

    pub fn record(&mut self, row: serde_json::Value) {
        self.rows += 1;
        // Children pool their timings, so the first speaks for all.
        if let (Some(path), None | Some(0)) = (&self.options.json, Condition::child_number()) {
            writeln!(File::options().create(true).append(true).open(path).unwrap(), "{row}")
                .unwrap();
        }
    }
}

/// An ordinary `Vec` of ones, whose pages are faulted in on all cores.
pub fn touched(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    bytes.par_chunks_mut(2 * MIB).for_each(|chunk| chunk.fill(1));
    bytes
}

/// Compares on all cores.
pub fn equal(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && a.par_chunks(MIB / 4).zip(b.par_chunks(MIB / 4)).all(|(a, b)| a == b)
}

/// The seconds of one call, over `batch` of them.
pub fn time(batch: usize, call: &mut dyn FnMut()) -> f64 {
    let start = Instant::now();
    (0..batch).for_each(|_| call());
    start.elapsed().as_secs_f64() / batch as f64
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

pub fn show(bytes: usize, seconds: f64) -> String {
    let time = match seconds {
        ..1e-6 => format!("{:.1} ns", seconds * 1e9),
        ..1e-3 => format!("{:.2} us", seconds * 1e6),
        _ => format!("{:.2} ms", seconds * 1e3),
    };
    match bytes {
        0 => format!("{time:>10}"),
        _ => format!("{time:>10} {:7.1} GB/s", bytes as f64 / seconds / 1e9),
    }
}

pub fn size(bytes: usize) -> String {
    match bytes.trailing_zeros() {
        30.. => format!("{} GiB", bytes >> 30),
        20.. => format!("{} MiB", bytes >> 20),
        10.. => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}

/// The processor time of the whole process so far, in seconds, where the system tells it.
pub fn cpu_seconds() -> f64 {
    #[cfg(unix)]
    {
        let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call writes only the value that it is given.
        unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut now) };
        now.tv_sec as f64 + now.tv_nsec as f64 * 1e-9
    }
    #[cfg(not(unix))]
    f64::NAN
}
