//! What queued work holds in place of the user's `File` on Windows, which has no limit on handles
//! that queued work could reach.
#![forbid(unsafe_code)]

use std::{borrow::Borrow, fs::File, io};

pub(crate) struct Descriptor(File);

impl Descriptor {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        file.try_clone().map(Self)
    }

    pub(crate) fn is_among_the_last(&self) -> bool {
        false
    }
}

impl Borrow<File> for Descriptor {
    fn borrow(&self) -> &File {
        &self.0
    }
}
