//! One file of an open checkpoint.
#![forbid(unsafe_code)]

use std::{
    fs::{self, File, Metadata},
    path::{self, Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use super::{
    errors::malformed,
    header::{self, ByName, Entry},
};
use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Shard {
    /// Absolute, so that it outlasts a change of the working directory.
    pub(super) path: PathBuf,
    pub(super) data_start: usize,
    /// `None` in a checkpoint with too many shards to keep them all open.
    file: Option<Arc<File>>,
    version: Version,
}

/// Tells a file from what is later written in its place.
#[derive(Debug, PartialEq)]
pub(super) struct Version {
    len: u64,
    modified: Option<SystemTime>,
    #[cfg(unix)]
    inode: u64,
}

impl Version {
    pub(super) fn of(status: &Metadata) -> Self {
        Self {
            len: status.len(),
            modified: status.modified().ok(),
            #[cfg(unix)]
            inode: std::os::unix::fs::MetadataExt::ino(status),
        }
    }
}

/// Looks first, because opening a pipe would wait for a writer.
pub(super) fn open_regular(path: &Path) -> Result<(File, Metadata)> {
    if !fs::metadata(path).map_err(Error::io)?.is_file() {
        return Err(Error::invalid("this is not a regular file"));
    }
    let file = File::open(path).map_err(Error::io)?;
    file.metadata().map(|status| (file, status)).map_err(Error::io)
}

impl Shard {
    pub(super) fn open(path: &Path, stays_open: bool) -> Result<(Self, ByName<Entry>)> {
        let (file, status) = open_regular(path)?;
        let (data_start, header) = header::read(&file, status.len())?;
        let (path, file) = (path::absolute(path).map_err(Error::io)?, Arc::new(file));
        let version = Version::of(&status);
        Ok((Self { path, data_start, file: stays_open.then_some(file), version }, header))
    }

    /// The file, if it is still the one that the header came from.
    pub(super) fn file(&self) -> Result<Arc<File>> {
        let file = match &self.file {
            Some(file) => file.clone(),
            None => Arc::new(open_regular(&self.path)?.0),
        };
        let version = Version::of(&file.metadata().map_err(Error::io)?);
        if version != self.version {
            return Err(malformed(format!(
                "the file has changed since it was opened: it had {} bytes, and has {}",
                self.version.len, version.len
            )));
        }
        Ok(file)
    }
}
