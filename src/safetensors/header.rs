//! A file's header: its length in eight bytes, then JSON that says where each tensor lies.
#![forbid(unsafe_code)]

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    io::Read,
    marker::PhantomData,
};

pub(super) use safetensors::tensor::TensorInfo as Entry;
use safetensors::{SafeTensorError, tensor::Metadata};
use serde::{Deserialize, Deserializer, Serialize, de};

use super::errors::malformed;
use crate::{Error, Result};

/// The format's limit for a header. An index gets the same.
pub(super) const MAX_JSON: usize = 100_000_000;
pub(super) const METADATA_KEY: &str = "__metadata__";
const PREFIX: usize = 8;

/// A JSON object with a `T` for each tensor. Unlike a map, it refuses a repeated name, and its
/// errors name the tensor.
pub(super) struct ByName<T> {
    pub(super) metadata: BTreeMap<String, String>,
    pub(super) tensors: Vec<(String, T)>,
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for ByName<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Visitor(PhantomData))
    }
}

struct Visitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
    type Value = ByName<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object whose keys are the names of tensors")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<ByName<T>, A::Error> {
        let (mut metadata, mut tensors) = (None, Vec::new());
        while let Some(name) = map.next_key::<String>()? {
            let named = |error| de::Error::custom(format_args!("{name:?}: {error}"));
            if name != METADATA_KEY {
                let value = map.next_value().map_err(named)?;
                tensors.push((name, value));
            } else if metadata.replace(map.next_value::<Option<_>>().map_err(named)?).is_some() {
                return Err(de::Error::duplicate_field(METADATA_KEY));
            }
        }
        let mut seen = HashSet::with_capacity(tensors.len());
        if let Some((name, _)) = tensors.iter().find(|(name, _)| !seen.insert(name)) {
            return Err(de::Error::custom(format_args!("the tensor {name:?} is listed twice")));
        }
        Ok(ByName { metadata: metadata.flatten().unwrap_or_default(), tensors })
    }
}

/// Reads the header of a file of `len` bytes. Gives where the data starts, and the tensors in the
/// order of their bytes, which cover the rest of the file exactly.
pub(super) fn read(mut file: impl Read, len: u64) -> Result<(usize, ByName<Entry>)> {
    let too_long = |_| Error::unsupported("the file is longer than this machine can address");
    let len = usize::try_from(len).map_err(too_long)?;
    let Some(rest) = len.checked_sub(PREFIX) else {
        return Err(malformed(format!("the file has {len} bytes, too few for a header")));
    };
    let mut prefix = [0; PREFIX];
    file.read_exact(&mut prefix).map_err(Error::io)?;
    let json_len = usize::try_from(u64::from_le_bytes(prefix)).unwrap_or(usize::MAX);
    if json_len > MAX_JSON {
        refuse_lfs_pointer(&prefix)?;
        return Err(malformed(format!(
            "this is no safetensors file: it states a header of {json_len} bytes, and the limit \
             is {MAX_JSON}"
        )));
    }
    let Some(data_len) = rest.checked_sub(json_len) else {
        return Err(malformed(format!(
            "the file is cut short: it has {len} bytes, and its header alone needs {}",
            PREFIX + json_len
        )));
    };
    let json = read_json(file, json_len)?;
    let mut header: ByName<Entry> = serde_json::from_str(&json)
        .map_err(|error| malformed(format_args!("the header is not valid: {error}")))?;
    header.tensors.sort_by_key(|(_, entry)| entry.data_offsets);

    let mut end = 0;
    for (name, entry) in &header.tensors {
        check(entry, end, data_len).map_err(|error| error.in_tensor(name))?;
        end = entry.data_offsets.1;
    }
    match data_len - end {
        0 => Ok((PREFIX + json_len, header)),
        extra => Err(malformed(format!("the file has {extra} bytes after its last tensor"))),
    }
}

/// Reads `len` bytes of text, which is at most [`MAX_JSON`].
pub(super) fn read_json(file: impl Read, len: usize) -> Result<String> {
    let mut json = String::new();
    json.try_reserve_exact(len).map_err(Error::out_of_memory)?;
    file.take(len as u64).read_to_string(&mut json).map_err(Error::io)?;
    Ok(json)
}

/// A clone made without Git LFS has a short text in place of each large file.
pub(super) fn refuse_lfs_pointer(start: &[u8]) -> Result<()> {
    if start.starts_with(b"version ") {
        return Err(malformed("this is a Git LFS pointer; `git lfs pull` fetches the real file"));
    }
    Ok(())
}

/// Checks a tensor that should start at `start`. The safetensors crate sees it alone, because its
/// verdict on a whole header does not say which tensor is wrong.
fn check(entry: &Entry, start: usize, data_len: usize) -> Result<()> {
    let Entry { dtype, shape, data_offsets: (first, end) } = entry;
    let data_offsets = (first.wrapping_sub(start), end.wrapping_sub(start));
    let alone = vec![(String::new(), Entry { data_offsets, ..entry.clone() })];
    let cause = match Metadata::new(None, alone) {
        _ if end < first => "the offsets are reversed".to_owned(),
        Ok(_) if *end <= data_len => return Ok(()),
        Ok(_) => format!("the file is cut short, and has only {data_len} bytes of data"),
        Err(SafeTensorError::InvalidOffset(_)) if *first < start => {
            format!("it overlaps the tensor before it, which ends at {start}")
        }
        Err(SafeTensorError::InvalidOffset(_)) => format!("it leaves a gap from {start}"),
        Err(SafeTensorError::TensorInvalidInfo) => "the size does not fit the shape".to_owned(),
        Err(SafeTensorError::MisalignedSlice) => "it ends inside a byte".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(malformed(format!("{dtype} of shape {shape:?} at {first}..{end}: {cause}")))
}

/// The bytes that come before the data. They end on a multiple of 8, which aligns every type.
pub(super) fn encode(
    metadata: &BTreeMap<String, String>,
    tensors: BTreeMap<&str, &Entry>,
) -> Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Header<'a> {
        #[serde(rename = "__metadata__", skip_serializing_if = "BTreeMap::is_empty")]
        metadata: &'a BTreeMap<String, String>,
        #[serde(flatten)]
        tensors: BTreeMap<&'a str, &'a Entry>,
    }
    let mut json = serde_json::to_vec(&Header { metadata, tensors }).map_err(malformed)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    check_json_len("header", &json)?;
    Ok([&(json.len() as u64).to_le_bytes(), &json[..]].concat())
}

/// Refuses to write what no reader would take.
pub(super) fn check_json_len(what: &str, json: &[u8]) -> Result<()> {
    match json.len() {
        ..=MAX_JSON => Ok(()),
        len => Err(Error::invalid(format!(
            "the {what} would have {len} bytes, and the limit is {MAX_JSON}"
        ))),
    }
}
