//! A user's file, checked for a load or a store before any byte changes.
#![forbid(unsafe_code)]

use std::{borrow::Borrow, fs::File};

use super::positional;
use crate::{Error, Result, layout::Role};

pub(crate) struct CheckedFile<'f> {
    pub(super) file: &'f File,
    /// The role of the transfer's other end: `Dst` for a load.
    pub(super) memory_role: Role,
    /// The user opened it with `O_DIRECT`.
    pub(super) is_direct: bool,
    limit: u64,
}

impl<'f> CheckedFile<'f> {
    /// For a load that reads nothing past `end`.
    pub(crate) fn for_load(file: &'f File, end: u64) -> Result<Self> {
        let metadata = file.metadata().map_err(Error::io)?;
        if !metadata.is_file() {
            return Err(Error::invalid(
                "only a regular file has positions; read others through a Cursor",
            ));
        }
        if !positional::size_is_known(file, &metadata, end).map_err(Error::io)? {
            return Err(Error::invalid(
                "the file's size is unknown, as in /proc and /sys; read it through a Cursor",
            ));
        }
        Self { file, memory_role: Role::Dst, is_direct: false, limit: metadata.len() }.check_mode()
    }

    pub(crate) fn for_store(file: &'f File) -> Result<Self> {
        let limit = i64::MAX.unsigned_abs();
        Self { file, memory_role: Role::Src, is_direct: false, limit }.check_mode()
    }

    #[cfg(unix)]
    fn check_mode(self) -> Result<Self> {
        use rustix::{fs::OFlags, io::Errno};

        let mode = super::descriptor::mode_of(self.file).map_err(Error::io)?;
        match self.memory_role {
            Role::Dst if mode & OFlags::RWMODE == OFlags::WRONLY => {
                Err(Error::io(Errno::BADF.into()))
            }
            Role::Src if mode.contains(OFlags::APPEND) => {
                Err(Error::invalid("the file is open for appending, which ignores the position"))
            }
            #[cfg(target_os = "linux")]
            _ if mode.contains(OFlags::DIRECT) => Ok(Self { is_direct: true, ..self }),
            _ => Ok(self),
        }
    }

    #[cfg(not(unix))]
    fn check_mode(self) -> Result<Self> {
        Ok(self)
    }

    /// The end that a transfer may not pass. A store makes the file grow.
    pub(crate) fn limit(&self) -> u64 {
        self.limit
    }
}

impl Borrow<File> for CheckedFile<'_> {
    fn borrow(&self) -> &File {
        self.file
    }
}
