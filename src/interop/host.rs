//! The caller's own host memory, as handles.
#![forbid(unsafe_code)]

use std::ops::Deref;

use super::foreign::{Fixed, Foreign};
use crate::{Kind, MemoryHandle, Result, ops};

impl MemoryHandle {
    /// A host handle over the bytes of `owner`, such as a `Vec<u8>` or a `memmap2::MmapMut`,
    /// without a copy. The owner is dropped after the last piece, and the last work queued on it.
    ///
    /// The bytes keep their alignment, and do not count in [`Domain::stats`](crate::Domain::stats).
    /// For bytes that must not be written, see [`ReadOnly`].
    ///
    /// ```
    /// use memdom::MemoryHandle;
    ///
    /// let vec = b"data".to_vec();
    /// let address = vec.as_ptr();
    /// let mut handle = MemoryHandle::from_owner(vec);
    /// handle.write(0, b"l")?;
    /// let vec = handle.into_vec()?;
    /// assert_eq!((&vec[..], vec.as_ptr()), (&b"lata"[..], address));
    /// # Ok::<(), memdom::Error>(())
    /// ```
    pub fn from_owner(owner: impl AsMut<[u8]> + Send + Sync + 'static) -> MemoryHandle {
        Foreign::of_owner(owner).into_handle()
    }

    /// The bytes, once the work queued on them has ended.
    ///
    /// A `Vec<u8>` given to [`MemoryHandle::from_owner`] comes back without a copy, if this is the
    /// only piece of it and starts where it does. Any other handle is copied.
    pub fn into_vec(mut self) -> Result<Vec<u8>> {
        let (len, piece) = (self.len(), self.piece_mut());
        if piece.offset == 0 && piece.domain().kind() == Kind::Host {
            let owner = piece.take_owner::<Fixed<Vec<u8>>>(ops::zero_now);
            if let Some(mut vec) = piece.checked("into_vec", || owner)?.and_then(|mut it| it.pop())
            {
                vec.truncate(len);
                return Ok(vec);
            }
        }
        self.to_vec()
    }
}

/// A handle that cannot be written. It is a [`MemoryHandle`] to every call that only reads one.
///
/// ```
/// use memdom::{Domain, ReadOnly};
///
/// let source = ReadOnly::from_owner(b"constant");
/// assert_eq!(source.to_domain(&Domain::preferred()?)?.to_vec()?, b"constant");
/// # Ok::<(), memdom::Error>(())
/// ```
///
/// ```compile_fail,E0596
/// let mut source = memdom::ReadOnly::from_owner(b"constant");
/// source.write(0, b"x");
/// ```
#[derive(Debug)]
pub struct ReadOnly(pub(super) MemoryHandle);

impl ReadOnly {
    /// As [`MemoryHandle::from_owner`], for a `memmap2::Mmap`, an `Arc<[u8]>` and the like.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Foreign::read_only(owner)
    }
}

impl From<MemoryHandle> for ReadOnly {
    fn from(handle: MemoryHandle) -> Self {
        Self(handle)
    }
}

impl Deref for ReadOnly {
    type Target = MemoryHandle;

    fn deref(&self) -> &MemoryHandle {
        &self.0
    }
}
