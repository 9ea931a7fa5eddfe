//! The driver's own blocking transfers, to time beside the library's.

use crate::{Kind, MemoryHandle, Native, Result, base::Place, driver::PlainCopy};

/// Writes and reads a handle's memory by plain driver calls, or by `memcpy` in `host`.
///
/// ```
/// let mut handle = memdom::Domain::host().create(4)?;
/// if let Some(mut plain) = memdom::testing::Baseline::of(&mut handle)? {
///     plain.write(1, b"hi")?;
/// }
/// assert_eq!(handle.to_vec()?, b"\0hi\0");
/// # Ok::<(), memdom::Error>(())
/// ```
pub struct Baseline<'a> {
    plain: Box<dyn PlainCopy + 'a>,
    native: Native<'a, ()>,
}

impl<'a> Baseline<'a> {
    /// Gives `None` where the backend has no plain call to compare with.
    pub fn of(handle: &'a mut MemoryHandle) -> Result<Option<Self>> {
        Self::over(handle, true)
    }

    /// Unless it is `writable`, it must only read.
    pub(super) fn over(handle: &'a MemoryHandle, writable: bool) -> Result<Option<Self>> {
        let native = Native::new(handle.piece(), writable)?;
        let plain = native.piece.domain().device().connection.driver().baseline()?;
        Ok(plain.map(|plain| Self { plain, native }))
    }

    /// Copies `data` to `offset`.
    ///
    /// # Panics
    ///
    /// If the range is not within the handle.
    pub fn write(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        let Some(dst) = self.place(offset, data.len()) else { return Ok(()) };
        // SAFETY: the range was checked, and the guard holds it exclusively.
        unsafe { self.plain.copy(dst, Place::new(Kind::Host, data.as_ptr() as usize), data.len()) }
    }

    /// Fills `out` from `offset`.
    ///
    /// # Panics
    ///
    /// If the range is not within the handle.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let Some(src) = self.place(offset, out.len()) else { return Ok(()) };
        let dst = Place::new(Kind::Host, out.as_mut_ptr() as usize);
        // SAFETY: the range was checked, and both ends are borrowed.
        unsafe { self.plain.copy(dst, src, out.len()) }
    }

    /// The start of a range of the handle, or `None` if the range is empty.
    fn place(&self, offset: usize, len: usize) -> Option<Place> {
        let size = self.native.len();
        let fits = offset.checked_add(len).is_some_and(|end| end <= size);
        assert!(fits, "{len} bytes at {offset} pass the end of a handle of {size}");
        (len > 0).then(|| self.native.place.add(offset))
    }
}

#[test]
fn a_baseline_moves_the_bytes_that_it_names_in_every_domain() -> Result<()> {
    for domain in crate::Domain::all() {
        let (mut handle, mut out) = (domain.create_from(b"abcdef")?, [0; 3]);
        let Some(mut plain) = Baseline::of(&mut handle)? else { continue };
        plain.write(1, b"XY")?;
        plain.read(2, &mut out)?;
        drop(plain);
        assert_eq!((&out, &handle.to_vec()?[..]), (b"Yde", &b"aXYdef"[..]), "{domain}");
    }
    Ok(())
}
