//! Making a file's data durable, as queued work.
#![forbid(unsafe_code)]

use std::{borrow::Borrow, fs::File};

use super::Descriptor;
use crate::{
    Domain, Error, Result,
    access::Claims,
    ops::{Cleared, Work},
};

pub(crate) struct FileSync {
    /// The queue's, for errors.
    domain: Domain,
    file: Descriptor,
}

impl FileSync {
    pub(crate) fn new(domain: &Domain, file: &File) -> Result<Self> {
        let file =
            Descriptor::of(file).map_err(|error| domain.with_site("sync", Error::io(error)))?;
        Ok(Self { domain: domain.clone(), file })
    }

    pub(crate) fn file(&self) -> &Descriptor {
        &self.file
    }
}

impl Work for FileSync {
    fn claims(&self) -> Claims<'_> {
        Claims::new()
    }

    fn is_external(&self) -> bool {
        true
    }

    fn run(&self, _: Cleared<'_>) -> Result<()> {
        File::sync_data(self.file.borrow()).map_err(Error::io)
    }

    fn with_site(&self, error: Error) -> Error {
        self.domain.with_site("sync", error)
    }
}
