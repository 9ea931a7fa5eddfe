//! An open checkpoint: what its headers say, before any tensor is read.
#![forbid(unsafe_code)]

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    path::Path,
    sync::Arc,
};

use safetensors::Dtype;

use super::{
    DLDataType, Tensor, errors::malformed, header::Entry, index, locate::locate, shard::Shard,
    types,
};
use crate::Result;

/// A checkpoint of more shards opens each again when it is loaded, to spare descriptors.
const MAX_OPEN_SHARDS: usize = 32;

/// A checkpoint whose headers have been read and checked. It can be loaded any number of times,
/// from any thread.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(super) tensors: Vec<TensorInfo>,
    pub(super) metadata: BTreeMap<String, String>,
}

/// A tensor as it will be loaded, after any [slice or conversion](Checkpoint::select).
#[derive(Clone)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name.
    pub name: String,
    /// The type of an item.
    pub dtype: DLDataType,
    /// The items along each axis.
    pub shape: Vec<usize>,
    /// The size of its memory.
    pub bytes: usize,
    pub(super) shard: Arc<Shard>,
    /// The type of an item in the file.
    pub(super) stored: Dtype,
    /// The position in the file of the whole tensor.
    pub(super) start: usize,
    /// How many of the whole tensor's items come before the first that is loaded.
    pub(super) first: usize,
    /// Those of the whole tensor, in items.
    pub(super) strides: Vec<usize>,
}

impl TensorInfo {
    /// The file that holds it.
    pub fn file(&self) -> &Path {
        &self.shard.path
    }

    fn new(shard: &Arc<Shard>, name: String, entry: Entry) -> Result<Self> {
        let Entry { dtype: stored, shape, data_offsets: (offset, end) } = entry;
        let dtype = types::to_dlpack(stored).map_err(|error| error.in_tensor(&name))?;
        let (start, strides) = (shard.data_start + offset, Tensor::new((), dtype, &shape).strides);
        let (shard, bytes) = (shard.clone(), end - offset);
        Ok(Self { name, dtype, shape, bytes, shard, stored, start, first: 0, strides })
    }
}

impl fmt::Debug for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TensorInfo")
            .field("name", &self.name)
            .field("dtype", &self.dtype)
            .field("shape", &self.shape)
            .field("bytes", &self.bytes)
            .finish_non_exhaustive()
    }
}

impl Checkpoint {
    /// Reads and checks the headers, and none of the data.
    ///
    /// | `path` | what opens |
    /// |---|---|
    /// | a file | that file; if it is absent, the index with its name and `.index.json` |
    /// | a `.json` file | the shards that this index names. The index decides which tensors there are |
    /// | a folder | its `model.safetensors`, or that file's index, or else its only checkpoint |
    /// | `models--ORG--NAME` in the Hugging Face cache | the snapshot of its main branch |
    ///
    /// A file that breaks the format is `Io`, of the kind `InvalidData`.
    pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
        let mut checkpoint = Self { tensors: Vec::new(), metadata: BTreeMap::new() };
        let opened = locate(path.as_ref()).and_then(|path| {
            let added = match index::is_index(&path) {
                true => checkpoint.add_index(&path),
                false => checkpoint.add_file(&path, true, |_| true),
            };
            added.map_err(|error| error.in_file(&path))
        });
        opened.map(|()| checkpoint).map_err(|error| error.during("open"))
    }

    /// The tensors, in the order of the files and of their bytes, which is the order of loading.
    pub fn tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.tensors.iter()
    }

    /// The header's `__metadata__`. Where shards disagree on a key, the first decides.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    fn add_index(&mut self, path: &Path) -> Result<()> {
        let shards = index::read(path)?;
        let stays_open = shards.len() <= MAX_OPEN_SHARDS;
        for (shard, names) in &shards {
            let shard = path.parent().unwrap_or(path).join(shard);
            let mut missing: HashSet<_> = names.iter().map(String::as_str).collect();
            let added = self.add_file(&shard, stays_open, |name| missing.remove(name));
            added.map_err(|error| error.in_file(&shard))?;
            if let Some(name) = missing.iter().min() {
                let reason = format!("the index puts it in {shard:?}, which does not hold it");
                return Err(malformed(reason).in_tensor(name));
            }
        }
        Ok(())
    }

    fn add_file(
        &mut self,
        path: &Path,
        stays_open: bool,
        mut is_wanted: impl FnMut(&str) -> bool,
    ) -> Result<()> {
        let (shard, header) = Shard::open(path, stays_open)?;
        let shard = Arc::new(shard);
        self.tensors.reserve(header.tensors.len());
        for (name, entry) in header.tensors.into_iter().filter(|(name, _)| is_wanted(name)) {
            self.tensors.push(TensorInfo::new(&shard, name, entry)?);
        }
        for (key, value) in header.metadata {
            self.metadata.entry(key).or_insert(value);
        }
        Ok(())
    }
}
