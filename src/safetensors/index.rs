//! The index of a sharded checkpoint: JSON that names the file of each tensor.
#![forbid(unsafe_code)]

use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
};

use serde::Deserialize;
use serde_json::json;

use super::{
    errors::malformed,
    header::{self, ByName, MAX_JSON},
    shard::open_regular,
};
use crate::Result;

/// What an index adds to the name of the file that it stands for.
pub(super) const SUFFIX: &str = ".index.json";

/// The index that stands for `path` once that is sharded.
pub(super) fn path_for(path: &Path) -> PathBuf {
    let mut index = path.as_os_str().to_owned();
    index.push(SUFFIX);
    index.into()
}

pub(super) fn is_index(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

/// The names of the tensors, under their shard's path from the index's folder.
pub(super) fn read(path: &Path) -> Result<BTreeMap<PathBuf, Vec<String>>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: ByName<String>,
    }
    let (file, status) = open_regular(path)?;
    let len = usize::try_from(status.len()).unwrap_or(usize::MAX);
    if len > MAX_JSON {
        return Err(malformed(format!("the index has {len} bytes, and the limit is {MAX_JSON}")));
    }
    let json = header::read_json(file, len)?;
    header::refuse_lfs_pointer(json.as_bytes())?;
    let index: Index = serde_json::from_str(json.trim_start_matches('\u{feff}'))
        .map_err(|error| malformed(format_args!("the index is not valid: {error}")))?;

    let mut shards = BTreeMap::<_, Vec<_>>::new();
    for (name, shard) in index.weight_map.tensors {
        let shard = path_within_folder(&shard).map_err(|error| error.in_tensor(&name))?;
        shards.entry(shard).or_default().push(name);
    }
    Ok(shards)
}

/// Judges a downloaded name by its text alone, since the Hugging Face cache is made of symbolic
/// links that do lead out of the folder. A name that leads out on Windows is refused everywhere.
pub(super) fn path_within_folder(name: &str) -> Result<PathBuf> {
    let steps = || Path::new(name).components().filter(|step| *step != Component::CurDir);
    let leaves = steps().any(|step| !matches!(step, Component::Normal(_)))
        || name.starts_with('\\')
        || matches!(name.as_bytes(), [b'a'..=b'z' | b'A'..=b'Z', b':', b'/' | b'\\', ..])
        || name.split(['/', '\\']).any(|step| step == "..");
    if leaves || steps().next().is_none() {
        return Err(malformed(format!("{name:?} does not name a file within the folder")));
    }
    Ok(steps().collect())
}

/// `total_size` counts the bytes of the tensors.
pub(super) fn encode(weight_map: &BTreeMap<&str, &str>, total_size: u64) -> Result<Vec<u8>> {
    let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
    let json = format!("{index:#}\n").into_bytes();
    header::check_json_len("index", &json).map(|()| json)
}
