//! A kernel's arguments, as a backend gets them.
#![forbid(unsafe_code)]

use std::{any::TypeId, fmt};

use bytemuck::Pod;
use smallvec::SmallVec;

use super::{Image, Sampler};
use crate::{Error, base::Place};

/// The kind of argument that a parameter takes, as far as the driver reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Takes {
    Pointer,
    /// PTX gives pointers and 64-bit integers one type.
    PointerOrInteger,
    Integer,
    Float,
    /// A struct, a vector, or a value of which the driver tells nothing.
    Bytes,
    Local,
    Sampler,
    Image2d,
    Image3d,
    WrittenImage2d,
    WrittenImage3d,
    /// Something that no argument can stand for, such as a pipe.
    Other,
}

impl Takes {
    /// The kind of a value of `T`: `Integer`, `Float` or `Bytes`.
    pub(crate) fn of<T: Pod>() -> Takes {
        macro_rules! is_any_of {
        ($($number:ty)*) => { $(TypeId::of::<T>() == TypeId::of::<$number>())||* };
    }
        if is_any_of!(f32 f64) {
            Takes::Float
        } else if is_any_of!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize) {
            Takes::Integer
        } else {
            Takes::Bytes
        }
    }
}

/// How a kernel sees a range of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    Pointer,
    /// Through a pointer stored elsewhere. It fills no parameter.
    Indirect,
    Image(Image),
}

/// One argument.
#[derive(Clone, Debug)]
pub(crate) enum Binding {
    /// An empty range stands for a null pointer.
    Memory {
        place: Place,
        len: usize,
        written: bool,
        usage: Usage,
    },
    /// `Takes` is `Integer`, `Float` or `Bytes`.
    Value(SmallVec<[u8; 16]>, Takes),
    /// The number of the pass, which the launch sets before each.
    Pass(u32),
    Local(usize),
    Sampler(Sampler),
}

impl Binding {
    /// The start of memory that is not empty.
    pub(crate) fn place(&self) -> Option<Place> {
        if let Binding::Memory { place, len: 1.., .. } = *self { Some(place) } else { None }
    }

    pub(crate) fn is_indirect(&self) -> bool {
        matches!(self, Binding::Memory { usage: Usage::Indirect, .. })
    }

    /// The bytes and the kind of an argument that is passed by value.
    pub(crate) fn value(&self) -> Option<(&[u8], Takes)> {
        match self {
            Binding::Value(bytes, kind) => Some((bytes, *kind)),
            Binding::Pass(number) => Some((bytemuck::bytes_of(number), Takes::Integer)),
            _ => None,
        }
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Binding::Memory { usage: Usage::Image(image), written, .. } => {
                let access = if *written { "written" } else { "read" };
                write!(f, "a {access} {}D image", if image.is_3d { 3 } else { 2 })
            }
            Binding::Memory { usage: Usage::Indirect, .. } => f.write_str("indirect memory"),
            Binding::Memory { written: true, .. } => f.write_str("written memory"),
            Binding::Memory { .. } => f.write_str("read memory"),
            Binding::Value(bytes, Takes::Float) => write!(f, "a float of {} bytes", bytes.len()),
            Binding::Value(bytes, Takes::Integer) => {
                write!(f, "an integer of {} bytes", bytes.len())
            }
            Binding::Value(bytes, _) => write!(f, "a value of {} bytes", bytes.len()),
            Binding::Pass(_) => f.write_str("the number of the pass, a u32"),
            Binding::Local(_) => f.write_str("local memory"),
            Binding::Sampler(_) => f.write_str("a sampler"),
        }
    }
}

/// Adds an argument's position to an error about it.
#[cold]
pub(crate) fn in_argument(index: usize, mut error: Error) -> Error {
    /// `OutOfBounds` names its side by a `&'static str`, so each position needs a constant.
    macro_rules! sides {
        ($($index:literal)*) => { [$(concat!("argument ", $index)),*] };
    }
    const SIDES: [&str; 32] = sides!(
        0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
    );
    match &mut error {
        Error::InvalidArgument { reason, .. } | Error::Unsupported { reason, .. } => {
            *reason = format!("argument {index}: {reason}");
        }
        Error::OutOfBounds { side, .. } => *side = SIDES.get(index).unwrap_or(side),
        _ => {}
    }
    error
}
