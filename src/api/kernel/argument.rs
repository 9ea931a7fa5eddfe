//! The arguments of a launch, as a user gives them.
#![forbid(unsafe_code)]

use std::{
    fmt,
    marker::PhantomData,
    ops::{Bound, RangeBounds},
    sync::Arc,
};

use bytemuck::Pod;
use sealed::Lend;
use smallvec::SmallVec;

use crate::{
    Buffer, Error, MemoryHandle, Mirror, Result,
    access::{Allocation, piece::check_range},
    driver::kernel::{Binding, Image, Sampler, Takes, Usage},
};

type Bounds = (Bound<usize>, Bound<usize>);

const ALL: Bounds = (Bound::Unbounded, Bound::Unbounded);

/// One argument of a [launch](crate::Queue::launch). It borrows its memory until the launch is
/// queued. If it is invalid, such as a range out of bounds, the launch returns the error.
///
/// ```
/// use memdom::{Arg, Buffer, Domain};
///
/// let domain = Domain::preferred()?;
/// let (x, mut y) = (Buffer::<f32>::new(&domain, 8)?, Buffer::<f32>::new(&domain, 4)?);
/// // For `kernel void scale(global float *y, global const float *x, float by)`.
/// let arguments = [Arg::write(&mut y), Arg::read_range(&x, ..4), Arg::value(0.5f32)];
/// # Ok::<(), memdom::Error>(())
/// ```
#[must_use]
pub struct Arg<'a> {
    pub(super) checked: Result<(Binding, Option<Arc<Allocation>>), Box<Error>>,
    borrow: PhantomData<&'a ()>,
}

/// What a kernel can read: a `&MemoryHandle`, a `&Buffer<T>` or a `&mut Mirror<T>`.
pub trait Readable<'a>: Lend<'a> {}

/// What a kernel can write: a `&mut` of a `MemoryHandle`, a `Buffer<T>` or a `Mirror<T>`.
pub trait Writable<'a>: Readable<'a> {}

mod sealed {
    pub trait Lend<'a> {
        fn lend(self, range: super::Bounds, written: bool) -> super::Arg<'a>;
    }
}

impl<'a, M: Lend<'a>> Readable<'a> for M {}
impl<'a, M> Writable<'a> for &'a mut M where &'a mut M: Readable<'a> {}

impl<'a> Lend<'a> for &'a MemoryHandle {
    fn lend(self, range: Bounds, written: bool) -> Arg<'a> {
        Arg::of_items::<u8>(self, range, written)
    }
}

impl<'a, T: Pod> Lend<'a> for &'a Buffer<T> {
    fn lend(self, range: Bounds, written: bool) -> Arg<'a> {
        Arg::of_items::<T>(self.as_handle(), range, written)
    }
}

impl<'a, M> Lend<'a> for &'a mut M
where
    &'a M: Lend<'a>,
{
    fn lend(self, range: Bounds, written: bool) -> Arg<'a> {
        (&*self).lend(range, written)
    }
}

impl<'a, T: Pod> Lend<'a> for &'a mut Mirror<T> {
    fn lend(self, range: Bounds, written: bool) -> Arg<'a> {
        let synced = check_range("argument's", range, self.len()).and_then(|_| match written {
            true => self.changing_device("launch", range).map(|buffer| &*buffer),
            false => self.device(),
        });
        synced.map_or_else(|error| Arg::new(Err(error)), |buffer| buffer.lend(range, written))
    }
}

fn bounds(range: impl RangeBounds<usize>) -> Bounds {
    (range.start_bound().cloned(), range.end_bound().cloned())
}

impl<'a> Arg<'a> {
    fn new(checked: Result<(Binding, Option<Arc<Allocation>>)>) -> Self {
        Self { checked: checked.map_err(Box::new), borrow: PhantomData }
    }

    fn plain(binding: Binding) -> Self {
        Self::new(Ok((binding, None)))
    }

    fn of_items<T>(handle: &'a MemoryHandle, range: Bounds, written: bool) -> Self {
        let (piece, size) = (handle.piece(), size_of::<T>());
        Self::new(check_range("argument's", range, piece.len / size).map(|items| {
            let (place, len) = (piece.place(items.start * size), items.len() * size);
            let binding = Binding::Memory { place, len, written, usage: Usage::Pointer };
            (binding, Some(piece.allocation.clone()))
        }))
    }

    /// Memory that the kernel only reads. A mirror sends the host's changes first.
    pub fn read(memory: impl Readable<'a>) -> Self {
        memory.lend(ALL, false)
    }

    /// Memory that the kernel may read and write. Bytes that it leaves alone keep their values.
    /// A mirror sends the host's changes first, and fetches the kernel's when the host next looks.
    pub fn write(memory: impl Writable<'a>) -> Self {
        memory.lend(ALL, true)
    }

    /// As [`Arg::read`], with a pointer to the start of `range`: bytes of a handle, or items of a
    /// buffer or mirror. An empty range is a null pointer.
    pub fn read_range(memory: impl Readable<'a>, range: impl RangeBounds<usize>) -> Self {
        memory.lend(bounds(range), false)
    }

    /// As [`Arg::write`], for a range as in [`Arg::read_range`].
    pub fn write_range(memory: impl Writable<'a>, range: impl RangeBounds<usize>) -> Self {
        memory.lend(bounds(range), true)
    }

    /// A number, an array for a vector type, or a struct.
    pub fn value<T: Pod>(value: T) -> Self {
        let bytes = SmallVec::from_slice(bytemuck::bytes_of(&value));
        Self::plain(Binding::Value(bytes, Takes::of::<T>()))
    }

    /// A value, as its bytes.
    pub fn bytes(bytes: &[u8]) -> Self {
        /// More than any driver allows for all of a kernel's parameters together.
        const MAX_BYTES: usize = 1 << 20;
        if bytes.len() > MAX_BYTES {
            let reason = format!("{} bytes are too many for a value; use a handle", bytes.len());
            return Self::new(Err(Error::invalid(reason)));
        }
        Self::plain(Binding::Value(SmallVec::from_slice(bytes), Takes::Bytes))
    }

    /// The number of the pass, from 0, as a `u32`. See
    /// [`Queue::launch_passes`](crate::Queue::launch_passes).
    pub fn pass() -> Self {
        Self::plain(Binding::Pass(0))
    }

    /// Memory of this size for each group. On OpenCL it fills a `local` pointer. On CUDA it fills
    /// no parameter, and adds to the `extern __shared__` array. A host closure ignores it.
    pub fn local(bytes: usize) -> Self {
        Self::plain(Binding::Local(bytes))
    }

    /// An OpenCL sampler.
    pub fn sampler(sampler: Sampler) -> Self {
        Self::plain(Binding::Sampler(sampler))
    }

    /// Passes this memory to an OpenCL kernel as an image. It must have the image's size.
    ///
    /// Unless [`Image::is_in_place`], the device copies the pixels in before the kernel, and back
    /// after it if the argument is written.
    pub fn image(self, image: Image) -> Self {
        self.used_as(Usage::Image(image))
    }

    /// Declares memory that the kernel reaches through a pointer stored elsewhere. It is ordered
    /// and kept alive as any argument is, and fills no parameter.
    pub fn indirect(self) -> Self {
        self.used_as(Usage::Indirect)
    }

    fn used_as(mut self, new: Usage) -> Self {
        match &mut self.checked {
            Ok((Binding::Memory { usage: usage @ Usage::Pointer, .. }, _)) => *usage = new,
            Ok((other, _)) => {
                let reason = format!("only plain memory can be an image or indirect, not {other}");
                return Self::new(Err(Error::invalid(reason)));
            }
            Err(_) => {}
        }
        self
    }
}

impl fmt::Debug for Arg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.checked {
            Ok((binding, _)) => write!(f, "Arg({binding})"),
            Err(error) => write!(f, "Arg({})", error.reason()),
        }
    }
}
