//! Choosing what to load: some tensors, slices of them, and their types.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::{Checkpoint, DLDataType, TensorInfo, convert, types};
use crate::{Error, Result};

/// What [`Checkpoint::select`] takes of one tensor.
#[derive(Clone, Debug)]
#[must_use]
pub struct Part {
    slices: Vec<(usize, Range<usize>)>,
    dtype: Option<DLDataType>,
}

impl Part {
    /// The tensor as it is.
    pub fn whole() -> Self {
        Self { slices: Vec::new(), dtype: None }
    }

    /// Keeps `range` of `axis`. A later slice cuts what the earlier ones have left. Each run of
    /// items that is kept must start and end on a byte.
    pub fn slice(mut self, axis: usize, range: Range<usize>) -> Self {
        self.slices.push((axis, range));
        self
    }

    /// Converts among `F32`, `F16` and `BF16` on the way. Numbers round to the nearest, ties to
    /// even, and NaN stays NaN. A tensor that is stored with this type is copied bit for bit.
    pub fn convert(self, dtype: DLDataType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    fn of(self, whole: &TensorInfo) -> Result<TensorInfo> {
        let mut part = whole.clone();
        let shape = &mut part.shape;
        for (axis, range) in self.slices {
            if shape.get(axis).is_none_or(|&count| range.start > range.end || range.end > count) {
                let reason = format!("the shape {shape:?} has no {range:?} along axis {axis}");
                return Err(Error::invalid(reason));
            }
            // Only the strides of an empty tensor can be large enough to saturate.
            part.first = part.first.saturating_add(range.start.saturating_mul(part.strides[axis]));
            shape[axis] = range.len();
        }
        part.dtype = self.dtype.unwrap_or(part.dtype);
        let dtype = types::from_dlpack(part.dtype)?;
        convert::between(part.stored, dtype)?;
        part.bytes = types::size_of_tensor(dtype, shape)?;
        part.runs()?;
        Ok(part)
    }
}

impl Checkpoint {
    /// A checkpoint of the parts that `choose` gives, without the tensors for which it gives
    /// `None`. Nothing is read. A part that cannot be had is `InvalidArgument`.
    ///
    /// ```no_run
    /// use memdom::safetensors::{Checkpoint, DLDataType, Part};
    ///
    /// // The second of four ranks takes its share of each matrix's rows, as `bf16`.
    /// let share = Checkpoint::open("model")?.select(|tensor| match tensor.shape[..] {
    ///     [rows, _] => Some(Part::whole().slice(0, rows / 4..rows / 2).convert(DLDataType::BF16)),
    ///     _ => Some(Part::whole()),
    /// })?;
    /// let tensors = share.load(&memdom::Domain::preferred()?)?;
    /// # Ok::<(), memdom::Error>(())
    /// ```
    pub fn select(&self, mut choose: impl FnMut(&TensorInfo) -> Option<Part>) -> Result<Self> {
        let part_of = |tensor: &TensorInfo| {
            let part = choose(tensor)?.of(tensor);
            Some(part.map_err(|error| tensor.blame(error).during("select")))
        };
        let tensors = self.tensors().filter_map(part_of).collect::<Result<_>>()?;
        Ok(Self { tensors, metadata: self.metadata.clone() })
    }
}

/// The bytes of the file that make up a tensor: runs of `width`, repeated along `axes`.
pub(super) struct Runs {
    pub(super) start: usize,
    pub(super) width: usize,
    /// The count and the pitch of each, innermost first.
    pub(super) axes: Vec<(usize, usize)>,
}

impl TensorInfo {
    pub(super) fn blame(&self, error: Error) -> Error {
        error.in_tensor(&self.name).in_file(self.file())
    }

    /// Counts in items until the end, since some types are smaller than a byte. Nothing overflows,
    /// because the whole tensor's bits do not.
    pub(super) fn runs(&self) -> Result<Runs> {
        if self.bytes == 0 {
            return Ok(Runs { start: self.start, width: 0, axes: Vec::new() });
        }
        let (mut width, mut axes) = (1, Vec::new());
        for (&count, &pitch) in self.shape.iter().zip(&self.strides).rev() {
            match axes.last_mut() {
                _ if count == 1 => {}
                None if width == pitch => width *= count,
                Some((inner, step)) if *inner * *step == pitch => *inner *= count,
                _ => axes.push((count, pitch)),
            }
        }
        let in_bytes = |items: usize| match items * self.stored.bitsize() {
            bits if bits.is_multiple_of(8) => Ok(bits / 8),
            _ => Err(Error::invalid(format!("the slice cuts {} inside a byte", self.stored))),
        };
        for (_, pitch) in &mut axes {
            *pitch = in_bytes(*pitch)?;
        }
        Ok(Runs { start: self.start + in_bytes(self.first)?, width: in_bytes(width)?, axes })
    }
}
