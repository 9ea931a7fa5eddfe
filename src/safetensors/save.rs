//! Saving: check the tensors, write them to temporary files, and put those in place.
#![forbid(unsafe_code)]

use std::{
    borrow::Borrow,
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    fs::File,
    io::Write,
    path::Path,
};

use super::{
    Progress, Tensor,
    backlog::{Backlog, STEP, Transfer},
    file_map::FileMaps,
    header::{self, Entry, METADATA_KEY},
    index,
    replace::Target,
    types,
};
use crate::{Error, MemoryHandle, ReadOnly, Result};

/// Each step that is queued keeps a part of the file mapped.
const STEPS_AHEAD: usize = 3;

/// Saves `tensors`, which may be in any domains, as one file. If `path` is a folder, the file is
/// its `model.safetensors`.
///
/// The data goes to a temporary file, which is synced and then renamed. So whatever happens, `path`
/// holds the old checkpoint or the new one, and the new one is durable once the call returns. It
/// keeps the old one's mode. If the old one was sharded, its index and shards are removed last.
///
/// Strides that are not row-major, a handle of the wrong size, a type that the format lacks, a
/// repeated name and the name `__metadata__` are `InvalidArgument`, with nothing written.
pub fn save<'a, N: AsRef<str>, H: Borrow<MemoryHandle> + 'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (N, &'a Tensor<H>)>,
) -> Result<()> {
    SaveOptions::new().save(path, tensors)
}

/// Lets tensors over read-only memory be saved.
impl Borrow<MemoryHandle> for ReadOnly {
    fn borrow(&self) -> &MemoryHandle {
        self
    }
}

/// [`save`] with metadata, shards or progress.
///
/// ```no_run
/// use memdom::safetensors::{Checkpoint, SaveOptions};
///
/// let tensors = Checkpoint::open("model")?.load(&memdom::Domain::preferred()?)?;
/// let options = SaveOptions::new().metadata([("format", "pt")]).shard_size(5_000_000_000);
/// options.save("copy/model.safetensors", &tensors)?;
/// # Ok::<(), memdom::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SaveOptions {
    metadata: BTreeMap<String, String>,
    shard_size: Option<u64>,
}

impl SaveOptions {
    /// One file, and no metadata.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds to the `__metadata__` of every file.
    pub fn metadata(
        mut self,
        pairs: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        self.metadata.extend(pairs.into_iter().map(|(key, value)| (key.into(), value.into())));
        self
    }

    /// Saves shards of up to `bytes` of tensors each, in the order given, and an index. A larger
    /// tensor gets a shard of its own.
    ///
    /// For the path `model.safetensors` they are `model-00001-of-00002.safetensors` and so on, and
    /// `model.safetensors.index.json`. No shard is overwritten: where those names are taken, the
    /// new ones start with `model.1`. The old shards, or the old single file, are removed last.
    pub fn shard_size(self, bytes: u64) -> Self {
        Self { shard_size: Some(bytes), ..self }
    }

    /// As [`save`], with these options.
    pub fn save<'a, N: AsRef<str>, H: Borrow<MemoryHandle> + 'a>(
        &self,
        path: impl AsRef<Path>,
        tensors: impl IntoIterator<Item = (N, &'a Tensor<H>)>,
    ) -> Result<()> {
        self.save_with_progress(path, tensors, |_| Ok(()))
    }

    /// As [`SaveOptions::save`], and calls `progress` on this thread: first, after about every
    /// 32 MiB, and before each file is synced. An error from it cancels the save, which leaves the
    /// old checkpoint as it was.
    pub fn save_with_progress<'a, N: AsRef<str>, H: Borrow<MemoryHandle> + 'a, E: From<Error>>(
        &self,
        path: impl AsRef<Path>,
        tensors: impl IntoIterator<Item = (N, &'a Tensor<H>)>,
        mut progress: impl FnMut(Progress) -> Result<(), E>,
    ) -> Result<(), E> {
        let (path, tensors) = (path.as_ref(), Vec::from_iter(tensors));
        let blame = |error: Error| error.in_file(path).during("save");
        let blame_io = |error| blame(Error::io(error));
        let mut items = check(&tensors).map_err(blame)?;
        let total = items.iter().map(|item| item.handle.len() as u64).sum();
        let shards = self.lay_out(&mut items).map_err(blame)?;
        let target = Target::new(path).map_err(blame)?;

        let workspace = target.workspace().map_err(blame_io)?;
        let (old, mut files) = (target.old_status(), Vec::new());
        let mut backlog = Backlog::new(total, STEPS_AHEAD, &mut progress)?;
        for shard in &shards {
            let file = workspace.file(old.as_ref()).map_err(blame_io)?;
            shard.write(file.as_file(), &target.path, &mut backlog)?;
            file.as_file().sync_all().map_err(blame_io)?;
            files.push(file.into_temp_path());
        }
        if self.shard_size.is_none() {
            return Ok(target.replace_with_file(files.remove(0)).map_err(blame_io)?);
        }
        let index_of = |names: &[String]| {
            let mut weight_map = BTreeMap::new();
            for (shard, name) in shards.iter().zip(names) {
                weight_map.extend(shard.items.iter().map(|item| (item.name, name.as_str())));
            }
            index::encode(&weight_map, total)
        };
        Ok(target.replace_with_shards(&workspace, files, index_of).map_err(blame)?)
    }

    /// Gives at least one shard, which may be empty.
    fn lay_out<'a>(&self, mut items: &'a mut [Item<'a>]) -> Result<Vec<NewShard<'a>>> {
        let (limit, mut shards) = (self.shard_size.unwrap_or(u64::MAX), Vec::new());
        while !items.is_empty() || shards.is_empty() {
            let mut size = 0;
            let fitting = items.iter().take_while(|item| {
                size += item.handle.len() as u64;
                size <= limit
            });
            let count = fitting.count().max(1).min(items.len());
            let (own, rest) = items.split_at_mut(count);
            shards.push(NewShard::new(own, &self.metadata)?);
            items = rest;
        }
        Ok(shards)
    }
}

/// A tensor that has been checked.
struct Item<'a> {
    name: &'a str,
    handle: &'a MemoryHandle,
    /// Its offsets are set once the item has a shard.
    entry: Entry,
}

fn check<'a, N: AsRef<str>, H: Borrow<MemoryHandle>>(
    tensors: &'a [(N, &Tensor<H>)],
) -> Result<Vec<Item<'a>>> {
    let mut names = HashSet::new();
    let check_one = |(name, tensor): &'a (N, &Tensor<H>)| {
        let name = name.as_ref();
        let item = match name {
            METADATA_KEY => Err(Error::invalid("the format keeps this name for metadata")),
            _ if !names.insert(name) => Err(Error::invalid("the name is given twice")),
            _ => Item::new(name, tensor),
        };
        item.map_err(|error| error.in_tensor(name))
    };
    tensors.iter().map(check_one).collect()
}

impl<'a> Item<'a> {
    fn new(name: &'a str, tensor: &'a Tensor<impl Borrow<MemoryHandle>>) -> Result<Self> {
        let Tensor { shape, strides, .. } = tensor;
        let (handle, dtype) = (tensor.handle.borrow(), types::from_dlpack(tensor.dtype)?);
        let (needs, has) = (types::size_of_tensor(dtype, shape)?, handle.len());
        if needs != has {
            return Err(Error::invalid(format!(
                "{dtype} of shape {shape:?} needs {needs} bytes, and the handle has {has}"
            )));
        }
        // An axis that is never stepped along may have any stride.
        let row_major = Tensor::new((), tensor.dtype, shape).strides;
        let agrees = |axis: usize| has == 0 || shape[axis] == 1 || strides[axis] == row_major[axis];
        if strides.len() != shape.len() || !(0..shape.len()).all(agrees) {
            return Err(Error::invalid(format!(
                "the strides {strides:?} of the shape {shape:?} are not row-major"
            )));
        }
        let entry = Entry { dtype, shape: shape.clone(), data_offsets: (0, 0) };
        Ok(Self { name, handle, entry })
    }
}

/// The contents of one file.
struct NewShard<'a> {
    header: Vec<u8>,
    items: &'a [Item<'a>],
    len: usize,
}

impl<'a> NewShard<'a> {
    fn new(items: &'a mut [Item<'a>], metadata: &BTreeMap<String, String>) -> Result<Self> {
        // With the widest types first, every tensor is aligned for readers that map the file.
        items.sort_unstable_by_key(|item| (Reverse(item.entry.dtype), item.name));
        let mut end = 0;
        for item in &mut *items {
            item.entry.data_offsets = (end, end + item.handle.len());
            end += item.handle.len();
        }
        let entries = items.iter().map(|item| (item.name, &item.entry));
        let header = header::encode(metadata, entries.collect())?;
        Ok(Self { len: header.len() + end, header, items })
    }

    /// Fills `file`, one step at a time, so that little of it is mapped at once.
    fn write<E: From<Error>>(
        &self,
        mut file: &File,
        path: &'a Path,
        backlog: &mut Backlog<'a, E>,
    ) -> Result<(), E> {
        let blame = |error| Error::io(error).in_file(path).during("save");
        file.write_all(&self.header).map_err(blame)?;
        let mut maps = FileMaps::new(file, self.len as u64).map_err(blame)?;
        let start_of = |item: &Item<'_>| self.header.len() + item.entry.data_offsets.0;
        for start in (0..self.len).step_by(STEP) {
            let end = self.len.min(start + STEP);
            let mut map = maps.next(start..end, STEPS_AHEAD);
            let first = self.items.partition_point(|it| start_of(it) + it.handle.len() <= start);
            let items = self.items[first..].iter().take_while(|item| start_of(item) < end);
            for item in items.filter(|item| !item.handle.is_empty()) {
                let (handle, at) = (item.handle, start.max(start_of(item)));
                let range = at - start_of(item)..handle.len().min(end - start_of(item));
                let bytes = range.len();
                let transfer = Transfer { file: path, tensor: item.name, bytes, span: bytes };
                backlog.push(handle.domain(), transfer, |queue| match &mut map {
                    Some(map) => queue.copy(map, at - start, handle, range),
                    None => queue.store(handle, range, file, at as u64),
                })?;
            }
        }
        backlog.finish()
    }
}
