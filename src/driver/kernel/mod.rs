//! The traits through which a backend builds and launches users' kernels, and their types.
//!
//! A [`Compiler`] makes a [`Module`] from [`Code`]. The module has a [`Function`] for each kernel.

mod binding;
mod code;
mod headers;
mod image;
pub(crate) mod names;
pub(crate) mod options;

use std::{any::Any, cell::RefCell, ffi::CStr, sync::Arc};

use crate::{
    Error, Kind, Result,
    base::{Place, Unforked},
};
pub(crate) use binding::{Binding, Takes, Usage, in_argument};
pub(crate) use code::{Code, Language, c_string};
pub(crate) use headers::Headers;
pub use image::{Addressing, ChannelType, Channels, Image, Sampler};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Parameter {
    pub(crate) takes: Takes,
    /// The size of a value, or 0 where it is not known.
    pub(crate) size: usize,
    /// For messages.
    pub(crate) declaration: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    /// The driver's name for the kernel, which C++ mangles.
    pub(crate) name: String,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) required_group: Option<[usize; 3]>,
}

/// What a kernel needs and allows on its device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) largest_group: usize,
    pub(crate) longest_sides: [usize; 3],
    pub(crate) max_groups: [usize; 3],
    pub(crate) preferred_multiple: usize,
    pub(crate) local_memory: usize,
    pub(crate) private_memory: usize,
    /// The local memory that arguments may add.
    pub(crate) spare_local_memory: usize,
    /// The API has no launch without a group size.
    pub(crate) needs_group: bool,
    /// Local memory is a parameter, and not a property of the launch.
    pub(crate) local_takes_slot: bool,
    /// The kind of memory that images are made from, if the API has images and samplers.
    pub(crate) image_memory: Option<Kind>,
}

/// A checked grid. Unused dimensions are 1, and the group divides the items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) dimensions: u32,
    pub(crate) items: [usize; 3],
    pub(crate) group: Option<[usize; 3]>,
}

impl Shape {
    /// The number of items.
    pub(crate) fn count(&self) -> usize {
        self.items.iter().fold(1, |count, &side| count.saturating_mul(side))
    }
}

/// One run of a kernel, whose bindings fit it.
#[allow(dead_code, reason = "a build may have no backend with a compiler")]
pub(crate) struct Call<'a> {
    function: &'a dyn Function,
    pub(crate) bindings: &'a [Binding],
    pub(crate) shape: Shape,
    /// Driver objects that the backend makes for it, which must live until it has ended.
    pub(crate) temporaries: RefCell<Vec<Box<dyn Any + Send + Sync>>>,
}

#[allow(dead_code, reason = "a build may have no backend with a compiler")]
impl<'a> Call<'a> {
    pub(crate) fn new(function: &'a dyn Function, bindings: &'a [Binding], shape: Shape) -> Self {
        Self { function, bindings, shape, temporaries: RefCell::default() }
    }

    /// The kernel, as the backend's own type.
    pub(crate) fn function<F: Function>(&self) -> Result<&F> {
        let own = (self.function as &dyn Any).downcast_ref();
        own.ok_or_else(|| Error::unsupported("the kernel is of another backend"))
    }
}

pub(crate) struct Build {
    pub(crate) module: Unforked<dyn Module>,
    pub(crate) signatures: Vec<Signature>,
    /// The name by which users know each of the signatures.
    pub(crate) names: Vec<String>,
    pub(crate) log: String,
}

impl Build {
    pub(crate) fn new(module: Arc<dyn Module>, signatures: Vec<Signature>, log: String) -> Self {
        let names = names::of(&signatures);
        Self { module: Unforked::new(module), signatures, names, log }
    }
}

/// Builds users' kernels for one device.
pub(crate) trait Compiler {
    /// The languages that it takes, best first. The next one is tried if one is `Unavailable`.
    fn languages(&self) -> &'static [Language];

    /// The API's name in a stored program. Users keep those files, so it must never change.
    fn stored_name(&self) -> &'static str;

    /// The code is in one of [`Compiler::languages`].
    fn compile(&self, code: &Code) -> Result<Build>;

    /// `binary` must come from [`Module::binary`].
    unsafe fn load(&self, binary: &[u8]) -> Result<Arc<dyn Module>>;

    /// Whether kernels see an image over `place` without a copy. The place must be live.
    unsafe fn shows_in_place(&self, _image: &Image, _place: Place) -> bool {
        false
    }
}

pub(crate) trait Module: Send + Sync {
    fn binary(&self) -> Result<Vec<u8>>;

    fn function(self: Arc<Self>, name: &CStr) -> Result<(Arc<dyn Function>, Limits)>;
}

pub(crate) trait Function: Any + Send + Sync {
    /// The backend's own checks of an argument, whose kind is known to fit the parameter.
    fn check(&self, _slot: usize, _: &Parameter, _: &Binding) -> Result<()> {
        Ok(())
    }
}

/// A driver's refusal to build, with its compiler's log. Other failures stay as they are.
#[allow(dead_code, reason = "a build may have no backend with a compiler")]
pub(crate) fn refusal(error: Error, log: &str) -> Error {
    match error {
        Error::Driver { site, cause } => {
            Error::Build { site, log: format!("{}\n{cause}", log.trim()).trim().to_owned() }
        }
        other => other,
    }
}

/// Ends the log of a refused build with a likely cause and its cure.
#[allow(dead_code, reason = "a build may have no backend with a compiler")]
pub(crate) fn with_advice(mut error: Error, advice: &str) -> Error {
    if let Error::Build { log, .. } = &mut error {
        log.extend(["\n", advice]);
    }
    error
}
