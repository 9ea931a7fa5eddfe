//! How near the process is to its memory limits: those of its cgroups, and `ulimit -v`.
#![forbid(unsafe_code)]

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use super::{headroom, machine};
use crate::base::PerProcess;

/// Version 1 of cgroups has the last file of each list, and version 2 the others.
const LIMITS: &[&str] = &["memory.max", "memory.high", "memory.limit_in_bytes"];
const USAGES: &[&str] = &["memory.current", "memory.usage_in_bytes"];

/// The folder of a cgroup.
#[derive(Clone)]
struct Cgroup(PathBuf);

/// How many bytes must be freed so that, with `incoming` more, the process is near no limit.
pub(crate) fn excess(incoming: usize) -> usize {
    static CGROUPS: PerProcess<Vec<Cgroup>> = PerProcess::new();
    // Reading the files allocates.
    if headroom::is_exhausted() {
        return usize::MAX;
    }
    let cgroups = CGROUPS.get().or_else(|| {
        let found = limited_cgroups(Path::new("/proc/self")).ok()?;
        Some(CGROUPS.get_or_init(|| found.clone()))
    });
    let excesses = cgroups.into_iter().flatten().map(|cgroup| cgroup.excess(incoming));
    excesses.chain([address_space_excess(incoming)]).flatten().max().unwrap_or(0)
}

/// A process is near a limit when less than an eighth of it is free.
fn excess_over(limit: usize, used: usize, incoming: usize) -> usize {
    used.saturating_add(incoming).saturating_sub(limit - limit / 8)
}

#[cfg(target_os = "linux")]
fn address_space_excess(incoming: usize) -> Option<usize> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::As).current?;
    let statm = fs::read_to_string("/proc/self/statm").ok()?;
    let pages: usize = statm.split(' ').next()?.parse().ok()?;
    Some(excess_over(limit.try_into().ok()?, pages * rustix::param::page_size(), incoming))
}

#[cfg(not(target_os = "linux"))]
fn address_space_excess(_: usize) -> Option<usize> {
    None
}

/// The text of a file, which is empty if there is no such file.
fn read(path: PathBuf) -> io::Result<String> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        bytes => Ok(String::from_utf8_lossy(&bytes?).into_owned()),
    }
}

/// Those of a process's cgroups and their ancestors that limit memory. `process` is its folder in
/// `/proc`.
fn limited_cgroups(process: &Path) -> io::Result<Vec<Cgroup>> {
    let (memberships, mounts) = (read(process.join("cgroup"))?, read(process.join("mountinfo"))?);
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let mut found = Vec::new();
    for membership in memberships.lines() {
        let [_, controllers, path] = membership.splitn(3, ':').collect::<Vec<_>>()[..] else {
            continue;
        };
        for mount in mounts.lines() {
            let fields: Vec<_> = mount.split(' ').collect();
            let [_, _, _, root, mount_point, .., kind, _, options] = fields[..] else { continue };
            let is_version_1 = kind == "cgroup" && has_memory(controllers) && has_memory(options);
            let is_version_2 = kind == "cgroup2" && controllers.is_empty();
            // A container's mount shows only the part of the hierarchy that lies below `root`.
            let own =
                Path::new(path).strip_prefix(root).ok().filter(|_| is_version_1 || is_version_2);
            for below in own.into_iter().flat_map(Path::ancestors) {
                let cgroup = Cgroup(Path::new(mount_point).join(below));
                if cgroup.least(LIMITS)?.is_some_and(|limit| limit < machine::memory()) {
                    found.push(cgroup);
                }
            }
        }
    }
    Ok(found)
}

impl Cgroup {
    /// The least number in these files. `None` if each is missing, or says `max`.
    fn least(&self, files: &[&str]) -> io::Result<Option<usize>> {
        let texts: io::Result<Vec<_>> = files.iter().map(|file| read(self.0.join(file))).collect();
        Ok(texts?.iter().flat_map(|text| text.trim().parse()).min())
    }

    fn excess(&self, incoming: usize) -> Option<usize> {
        let (limit, used) = (self.least(LIMITS).ok()??, self.least(USAGES).ok()??);
        let excess = excess_over(limit, used, incoming);
        // The kernel takes much longer to write `memory.stat` than the other files.
        if excess == 0 {
            return Some(0);
        }
        let stat = read(self.0.join("memory.stat")).ok()?;
        let row = |name| stat.lines().find_map(|row| row.strip_prefix(name)?.parse().ok());
        // The kernel takes cached files back at need. Version 1 has them under `total_`.
        let active = row("total_active_file ").or_else(|| row("active_file "));
        let inactive = row("total_inactive_file ").or_else(|| row("inactive_file "));
        Some(active.into_iter().chain(inactive).fold(excess, usize::saturating_sub))
    }
}

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests {
    use super::*;

    /// Writes the files, with `@` for their folder, and gives the excess of each limited cgroup.
    fn excesses(files: &[(&str, &str)], incoming: usize) -> Vec<usize> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text.replace('@', root.path().to_str().unwrap())).unwrap();
        }
        let cgroups = limited_cgroups(root.path()).unwrap();
        cgroups.iter().map(|cgroup| cgroup.excess(incoming).unwrap()).collect()
    }

    #[test]
    fn version_2_counts_each_limited_ancestor_and_no_cached_file() {
        let files = [
            ("cgroup", "0::/pod/free/a:b\n"),
            ("mountinfo", "30 24 0:26 / @/fs rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"),
            ("fs/pod/free/a:b/memory.max", "16000\n"),
            ("fs/pod/free/a:b/memory.high", "8000\n"),
            ("fs/pod/free/a:b/memory.current", "6000\n"),
            ("fs/pod/free/memory.max", "max\n"),
            ("fs/pod/memory.max", "80000\n"),
            ("fs/pod/memory.high", "max\n"),
            ("fs/pod/memory.current", "79000\n"),
            ("fs/pod/memory.stat", "file 9000\nshmem 6000\ninactive_file 2000\nactive_file 1000\n"),
        ];
        assert_eq!(excesses(&files, 0), [0, 6000]);
        assert_eq!(excesses(&files, 1500), [500, 7500]);
    }

    #[test]
    fn version_1_is_found_below_the_root_of_a_container() {
        let mounts = "36 27 0:32 /docker/x @/cpu rw - cgroup cgroup rw,cpu\n\
                      37 27 0:33 /docker/x @/memory rw - cgroup cgroup rw,memory\n\
                      38 27 0:34 / @/unified rw - cgroup2 cgroup2 rw\n";
        let files = [
            ("cgroup", "5:cpu:/docker/x/other\n4:memory:/docker/x/free/job\n0::/\n"),
            ("mountinfo", mounts),
            ("memory/other/memory.limit_in_bytes", "8\n"),
            ("memory/free/job/memory.limit_in_bytes", "800\n"),
            ("memory/free/job/memory.usage_in_bytes", "750\n"),
            ("memory/free/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.limit_in_bytes", "8000\n"),
            ("memory/memory.usage_in_bytes", "8000\n"),
            (
                "memory/memory.stat",
                "active_file 1\ntotal_active_file 300\ntotal_inactive_file 20\n",
            ),
        ];
        assert_eq!(excesses(&files, 0), [50, 680]);
    }

    #[test]
    fn a_system_without_cgroups_has_no_limit() {
        assert!(excesses(&[], usize::MAX).is_empty());
    }
}
