//! Reading a handle by its driver's own calls, so that two of our mistakes cannot cancel.
#![forbid(unsafe_code)]

use super::Baseline;
use crate::{Error, MemoryHandle, Result, cpu::pages};

/// The bytes in the handle's native object, read by one raw driver call on a stream of its own.
/// It uses none of the library's routes.
///
/// ```
/// let handle = memdom::Domain::preferred()?.create_from(b"really there")?;
/// assert_eq!(memdom::testing::witness(&handle)?, b"really there");
/// # Ok::<(), memdom::Error>(())
/// ```
pub fn witness(handle: &MemoryHandle) -> Result<Vec<u8>> {
    handle.piece().checked("witness", || {
        let mut bytes = pages::zeroed::<u8>(handle.len())?;
        if !bytes.is_empty() {
            let plain = Baseline::over(handle, false)?;
            plain
                .ok_or_else(|| Error::unsupported("this backend has no witness"))?
                .read(0, &mut bytes)?;
        }
        Ok(bytes)
    })
}
