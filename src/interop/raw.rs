//! Memory that somebody else allocated, known only by its address.

use super::foreign::Foreign;
use crate::{
    Domain, Error, MemoryHandle, Result,
    access::Exposure,
    base::ALIGNMENT,
    driver::{HostAccess, RamCopies},
};

impl MemoryHandle {
    /// A handle over the `len` bytes at `address`, without a copy. `owner` is dropped after the
    /// last piece, and the last work queued on it; or at once, on an error.
    ///
    /// The bytes keep their alignment, and do not count in [`Domain::stats`]. `opencl` and Vulkan's
    /// kinds, whose drivers take no addresses, are `Unsupported`. A null address, and a range that
    /// wraps, are `InvalidArgument`.
    ///
    /// # Safety
    ///
    /// 1. The bytes lie in one allocation of the domain's kind, device and context. They stay
    ///    valid until `owner` is dropped. Any that are not initialised are written, by a transfer
    ///    to the handle, before they are read or mapped.
    /// 2. Earlier work on them has ended.
    /// 3. While the handle has a call, a guard or queued work, nothing else writes them, nor reads
    ///    those that it writes. In `svm-coarse` that goes for the whole allocation, which must not
    ///    be mapped: make one handle of it, and split that.
    ///
    /// ```
    /// use memdom::{Domain, MemoryHandle};
    ///
    /// let mut theirs = b"data".to_vec();
    /// let address = theirs.as_mut_ptr() as usize;
    /// // SAFETY: the handle keeps the `Vec`, which nothing else can reach.
    /// let mut handle = unsafe { MemoryHandle::from_raw(&Domain::host(), address, 4, theirs) }?;
    /// handle.write(0, b"l")?;
    /// assert_eq!(handle.to_vec()?, b"lata");
    /// # Ok::<(), memdom::Error>(())
    /// ```
    pub unsafe fn from_raw(
        domain: &Domain,
        address: usize,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<MemoryHandle> {
        let adopt = || {
            if !domain.info().has_addresses {
                return Err(Error::unsupported("this kind of memory has no addresses"));
            }
            if domain.device().info().ram_copies == RamCopies::Never {
                return Err(Error::unsupported("the driver takes no addresses; see `import`"));
            }
            if len == 0 {
                return domain.create(0);
            }
            if address < ALIGNMENT || len > isize::MAX.unsigned_abs().min(usize::MAX - address) {
                return Err(Error::invalid(format!("no memory has {len} bytes at {address:#x}")));
            }
            domain.device().connection.open()?;
            // The driver's record goes first, since the address can be given out again once freed.
            #[cfg(feature = "svm")]
            let owner = (super::opencl::note_foreign(domain, address, len)?, owner);
            // SAFETY: the caller's conditions.
            let mut memory = unsafe { Foreign::at(domain, address, len, owner) };
            // It may be a file's map, or be shared with another process.
            if domain.info().host == HostAccess::Resident {
                memory.exposure = Exposure::External;
            }
            Ok(memory.into_handle())
        };
        adopt().map_err(|error| domain.with_site("from_raw", error))
    }
}
