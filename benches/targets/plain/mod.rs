//! The baselines: each driver called as a competent user would, sharing no code with the library.

pub mod cuda;
pub mod opencl;

use memdom::{Domain, Kind};

/// One allocation, and a stream of its own. Calls only start their work: `finish` ends it.
///
/// The `unsafe` methods require that pointers and ranges stay valid until then.
pub trait Plain {
    unsafe fn start_write(&self, offset: usize, from: *const u8, len: usize);
    unsafe fn start_read(&self, offset: usize, to: *mut u8, len: usize);
    unsafe fn start_copy(&self, to: usize, from: usize, len: usize);
    /// The pattern is one that the driver takes.
    unsafe fn start_fill(&self, offset: usize, len: usize, pattern: &[u8]);
    /// Makes sure that the work starts without a further call.
    fn flush(&self) {}
    fn finish(&self);
    fn len(&self) -> usize;

    /// The host's address, where the specification lets the host use it.
    fn address(&self) -> Option<*mut u8>;

    /// Rows that lie `pitch` apart in the allocation, and `host_pitch` apart at `host`.
    unsafe fn start_rows(
        &self,
        up: bool,
        host: (*mut u8, usize),
        pitch: usize,
        extent: [usize; 2],
    ) {
        // SAFETY: the caller's condition.
        unsafe { row_by_row(self, up, host, pitch, extent) }
    }

    /// The driver's own map and unmap. Returns `false` if it has none.
    fn map(&self, _offset: usize, _len: usize, _writable: bool) -> bool {
        false
    }

    fn write(&self, offset: usize, data: &[u8]) {
        assert!(offset + data.len() <= self.len());
        // SAFETY: the range was checked, and the work ends within the borrow.
        unsafe { self.start_write(offset, data.as_ptr(), data.len()) };
        self.finish();
    }

    fn read(&self, offset: usize, out: &mut [u8]) {
        assert!(offset + out.len() <= self.len());
        // SAFETY: the range was checked, and the work ends within the borrow.
        unsafe { self.start_read(offset, out.as_mut_ptr(), out.len()) };
        self.finish();
    }

    fn to_vec(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= self.len());
        let mut vec = Vec::with_capacity(len);
        // SAFETY: the range was checked, and the read fills the room before it is counted.
        unsafe {
            self.start_read(offset, vec.as_mut_ptr(), len);
            self.finish();
            vec.set_len(len);
        }
        vec
    }

    fn copy(&self, to: usize, from: usize, len: usize) {
        assert!(to.max(from) + len <= self.len() && to.abs_diff(from) >= len);
        // SAFETY: the ranges were checked.
        unsafe { self.start_copy(to, from, len) };
        self.finish();
    }

    fn fill(&self, offset: usize, len: usize, pattern: &[u8]) {
        assert!(offset + len <= self.len());
        // SAFETY: the range was checked.
        unsafe { self.start_fill(offset, len, pattern) };
        self.finish();
    }
}

unsafe fn row_by_row(
    plain: &(impl Plain + ?Sized),
    up: bool,
    host: (*mut u8, usize),
    pitch: usize,
    [width, rows]: [usize; 2],
) {
    for row in 0..rows {
        // SAFETY: the row is within the caller's ranges.
        unsafe {
            let at = host.0.add(row * host.1);
            if up {
                plain.start_write(row * pitch, at, width)
            } else {
                plain.start_read(row * pitch, at, width)
            }
        }
    }
}

/// The CPU's own copies, on memory that the host may touch.
struct ByHost {
    address: *mut u8,
    len: usize,
    _owner: Box<dyn std::any::Any>,
}

impl Plain for ByHost {
    unsafe fn start_write(&self, offset: usize, from: *const u8, len: usize) {
        // SAFETY: the caller's condition.
        unsafe { self.address.add(offset).copy_from_nonoverlapping(from, len) }
    }

    unsafe fn start_read(&self, offset: usize, to: *mut u8, len: usize) {
        // SAFETY: the caller's condition.
        unsafe { self.address.add(offset).copy_to_nonoverlapping(to, len) }
    }

    unsafe fn start_copy(&self, to: usize, from: usize, len: usize) {
        // SAFETY: the caller's condition.
        unsafe { self.start_write(to, self.address.add(from), len) }
    }

    unsafe fn start_fill(&self, offset: usize, len: usize, pattern: &[u8]) {
        // SAFETY: the caller's condition.
        unsafe { self.address.add(offset).write_bytes(pattern[0], len) }
    }

    fn finish(&self) {}

    fn len(&self) -> usize {
        self.len
    }

    fn address(&self) -> Option<*mut u8> {
        Some(self.address)
    }
}

/// The `N` of a domain's name.
fn number(domain: &Domain) -> usize {
    domain.to_string().split_once(':').unwrap().1.parse().unwrap()
}

/// Memory of the domain's kind and device, moved by its driver's calls.
pub fn by_driver(domain: &Domain, len: usize) -> Box<dyn Plain> {
    match domain.kind() {
        Kind::Host => {
            let mut vec = vec![1u8; len];
            Box::new(ByHost { address: vec.as_mut_ptr(), len, _owner: Box::new(vec) })
        }
        Kind::Cuda | Kind::CudaPinned | Kind::CudaManaged => {
            Box::new(cuda::Memory::new(domain, len))
        }
        _ => Box::new(opencl::Memory::new(domain, len)),
    }
}

/// As [`by_driver`], but by `memcpy` where that is allowed, since it is the shorter way.
pub fn shortest(domain: &Domain, len: usize) -> Box<dyn Plain> {
    let plain = by_driver(domain, len);
    match plain.address() {
        Some(address) => Box::new(ByHost { address, len, _owner: Box::new(plain) }),
        None => plain,
    }
}
