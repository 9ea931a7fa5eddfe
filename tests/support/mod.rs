//! One named case for each domain or pair, and a visible one for each kind that is absent.
#![allow(dead_code, reason = "each test program uses its own part")]

use std::{
    env,
    ffi::{OsStr, OsString},
    process::{Command, ExitCode},
    sync::LazyLock,
};

use libtest_mimic::{Arguments, Trial};
use memdom::{Domain, Kind};

pub type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Khronos's ICD loader cuts this variable short in place, so it is read before any driver loads.
static ICD_FILES: LazyLock<Option<OsString>> = LazyLock::new(|| env::var_os("OCL_ICD_FILENAMES"));

/// Call first in a program that starts children with [`command`].
pub fn remember_drivers() {
    LazyLock::force(&ICD_FILES);
}

/// A child that finds the same drivers as this process.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.envs(ICD_FILES.iter().map(|files| ("OCL_ICD_FILENAMES", files)));
    command
}

pub fn case(name: impl Into<String>, body: impl FnOnce() -> Outcome + Send + 'static) -> Trial {
    Trial::test(name, move || body().map_err(Into::into))
}

/// A case that cannot run here, listed as ignored with the reason.
pub fn skipped(name: &str, reason: &str) -> Trial {
    let why = reason.to_owned();
    Trial::test(format!("{name} ({reason})"), move || Err(why.into())).with_ignored_flag(true)
}

pub fn in_each_domain(name: &str, body: fn(&Domain) -> Outcome) -> Vec<Trial> {
    let named = |domain: Domain| case(format!("{name}::{domain}"), move || body(&domain));
    Domain::all().into_iter().map(named).collect()
}

/// The body takes the destination, then the source.
pub fn for_each_pair(name: &str, body: fn(&Domain, &Domain) -> Outcome) -> Vec<Trial> {
    let all = Domain::all();
    let pairs = all.iter().flat_map(|dst| all.iter().map(|src| (dst.clone(), src.clone())));
    pairs
        .map(|(dst, src)| case(format!("{name}::{dst}<-{src}"), move || body(&dst, &src)))
        .collect()
}

/// Runs the cases. An absent kind is listed as ignored, and fails if `MEMDOM_REQUIRE` names it.
pub fn run(mut trials: Vec<Trial>) -> ExitCode {
    let present = Domain::all();
    let absent =
        Kind::ALL.iter().filter(|&&kind| present.iter().all(|domain| domain.kind() != kind));
    trials.extend(absent.map(|kind| skipped(&format!("domain::{kind}"), "absent")));
    for (name, error) in memdom::testing::missing_required() {
        trials.push(case(format!("required::{name}"), move || Err(error.into())));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
