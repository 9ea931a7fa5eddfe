//! ndarray's arrays, in logical order whatever their strides.

use std::{
    ops::Range,
    pin::Pin,
    task::{Context, Poll},
};

use bytemuck::Pod;
use ndarray::{Array, ArrayRef, Dimension, IntoDimension};

use super::handle::request::{DESTINATION, SOURCE};
use crate::{
    Download, Error, Event, MemoryHandle, Queue, Result,
    access::{Piece, piece::check_span},
    layout::{Axis, Grid, Role},
    ops::{Endpoint, Transfer, run_now},
};

/// An array, with the borrow that its side of a transfer needs.
enum ArrayEnd<'a, T, D> {
    Source(&'a ArrayRef<T, D>),
    Destination(&'a mut ArrayRef<T, D>),
}

impl Piece {
    /// Checks that `count` items fit from byte `offset` on, and gives their bytes.
    fn check_items<T>(
        &self,
        side: &'static str,
        offset: usize,
        count: usize,
    ) -> Result<Range<usize>> {
        // A broadcast array can be larger than memory.
        let end = offset as u128 + count as u128 * size_of::<T>() as u128;
        check_span(side, (offset as u128, end), self.len)
    }

    /// The transfer between an array and its items, which lie end to end from byte `offset`.
    fn with_array<'a, T: Pod, D: Dimension>(
        &self,
        offset: usize,
        array: ArrayEnd<'a, T, D>,
    ) -> Result<Transfer<'a>> {
        let (role, first, array) = match array {
            ArrayEnd::Source(array) => (Role::Src, array.as_ptr() as usize, array),
            ArrayEnd::Destination(array) => (Role::Dst, array.as_mut_ptr() as usize, &*array),
        };
        let (operation, side) =
            if role == Role::Src { ("write_array", DESTINATION) } else { ("read_array", SOURCE) };
        self.checked(operation, || self.check_items::<T>(side, offset, array.len()))?;
        let mut pitch = size_of::<T>();
        let axes = array.shape().iter().zip(array.strides()).rev().map(|(&count, &stride)| {
            let stride = role.pair(stride.cast_unsigned().wrapping_mul(size_of::<T>()), pitch);
            pitch = pitch.wrapping_mul(count);
            Axis { count, stride }
        });
        let layout = Grid::layout(if array.is_empty() { 0 } else { size_of::<T>() }, axes);
        // SAFETY: the layout names the array's items, which are borrowed for `'a` as `role` needs.
        let items = unsafe { Endpoint::scattered(first, role) };
        Ok(Transfer::new(operation, role.pair(items, self.end(offset)), layout))
    }
}

impl MemoryHandle {
    /// Writes the items of `array` end to end from byte `offset`, with the last index changing
    /// fastest, however the array is transposed, stepped or reversed.
    ///
    /// ```
    /// let matrix = ndarray::array![[1u8, 2], [3, 4]];
    /// let mut handle = memdom::Domain::preferred()?.create(4)?;
    /// handle.write_array(0, &matrix.t())?;
    /// assert_eq!(handle.to_vec()?, [1, 3, 2, 4]);
    /// # Ok::<(), memdom::Error>(())
    /// ```
    pub fn write_array<T: Pod, D: Dimension>(
        &mut self,
        offset: usize,
        array: &ArrayRef<T, D>,
    ) -> Result<()> {
        run_now(&self.piece().with_array(offset, ArrayEnd::Source(array))?)
    }

    /// Fills `array` from byte `offset`, in the order of [`MemoryHandle::write_array`].
    pub fn read_array<T: Pod, D: Dimension>(
        &self,
        offset: usize,
        array: &mut ArrayRef<T, D>,
    ) -> Result<()> {
        run_now(&self.piece().with_array(offset, ArrayEnd::Destination(array))?)
    }
}

/// A queued [`Queue::read_array`]. [`wait`](ArrayDownload::wait) or `.await` gives the array.
#[derive(Debug)]
#[must_use = "the data is lost unless it is waited for"]
pub struct ArrayDownload<T, D> {
    items: Download<T>,
    /// Boxed, so that the future is `Unpin` for any `D`.
    shape: Box<D>,
}

impl Queue {
    /// Queues [`MemoryHandle::write_array`]. Like [`Queue::write`], it returns once `array` is consumed.
    pub fn write_array<T: Pod, D: Dimension>(
        &self,
        dst: &mut MemoryHandle,
        offset: usize,
        array: &ArrayRef<T, D>,
    ) -> Result<Event> {
        self.submit_borrowed(dst.piece().with_array(offset, ArrayEnd::Source(array))?)
    }

    /// Queues [`MemoryHandle::read_array`] from byte `offset` into a new row-major array.
    ///
    /// ```
    /// let domain = memdom::Domain::preferred()?;
    /// let handle = domain.create_from(&[1, 2, 3, 4])?;
    /// let download = domain.queue()?.read_array::<u8, _>(&handle, 0, (2, 2))?;
    /// assert_eq!(download.wait()?, ndarray::array![[1, 2], [3, 4]]);
    /// # Ok::<(), memdom::Error>(())
    /// ```
    pub fn read_array<T: Pod + Send, S: IntoDimension>(
        &self,
        src: &MemoryHandle,
        offset: usize,
        shape: S,
    ) -> Result<ArrayDownload<T, S::Dim>> {
        const { assert!(size_of::<T>() > 0, "an array's items must have a size") };
        let (piece, shape) = (src.piece(), Box::new(shape.into_dimension()));
        let range = piece.checked("read_array", || {
            // A broadcast allocates nothing, and fails for exactly the shapes that no array can have.
            let count = ndarray::aview0(&()).broadcast((*shape).clone()).map(|array| array.len());
            let count =
                count.ok_or_else(|| Error::invalid(format!("the shape {shape:?} is too large")))?;
            piece.check_items::<T>(SOURCE, offset, count)
        })?;
        Ok(ArrayDownload { items: self.download(piece.download("read_array", range)?)?, shape })
    }
}

fn shaped<T, D: Dimension>(items: Vec<T>, shape: D) -> Array<T, D> {
    Array::from_shape_vec(shape, items).expect("the read has one item for each of the shape's")
}

impl<T: Pod, D: Dimension> ArrayDownload<T, D> {
    /// The read's event, to poll or to order other work behind.
    pub fn event(&self) -> &Event {
        self.items.event()
    }

    /// Blocks until the data is there.
    pub fn wait(self) -> Result<Array<T, D>> {
        Ok(shaped(self.items.wait()?, *self.shape))
    }
}

impl<T: Pod, D: Dimension> Future for ArrayDownload<T, D> {
    type Output = Result<Array<T, D>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.items).poll(context).map_ok(|items| shaped(items, D::clone(&self.shape)))
    }
}
