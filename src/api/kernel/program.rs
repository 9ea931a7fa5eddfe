//! A source, built for one device.

use std::{collections::BTreeMap, fmt, sync::Arc};

use super::{Kernel, Source, binary};
use crate::{
    Domain, Error, Result,
    driver::kernel::{Build, Compiler, Language},
    ops::launch::host::Closure,
    schedule::Connection,
};

/// A [`Source`], built for the device of one domain. Cheap to clone.
///
/// Each device keeps its latest 64 builds, so building the same text with the same options and
/// headers again, on any thread, compiles nothing. Programs are equal when they share a build and a
/// domain.
///
/// ```
/// use memdom::{Domain, Program, Source};
///
/// let source = Source::new().opencl("kernel void idle() {}").host("idle", |_| Ok(()));
/// let program = Program::build(&Domain::open("opencl,host")?, &source)?;
/// assert_eq!(program.kernel_names(), ["idle"]);
/// assert_eq!(program.kernel("idle")?.program(), &program);
/// # Ok::<(), memdom::Error>(())
/// ```
#[derive(Clone)]
pub struct Program {
    pub(super) form: Form,
    domain: Domain,
}

#[derive(Clone)]
pub(super) enum Form {
    Host(Arc<BTreeMap<String, Closure>>),
    Device(Arc<Build>),
}

pub(super) fn compiler(connection: &Connection) -> Result<&dyn Compiler> {
    connection.check().and_then(|()| connection.driver().compiler())
}

fn model_of(connection: &Connection) -> Result<String> {
    Ok(binary::model(&connection.info().name, compiler(connection)?.stored_name()))
}

fn build_form(domain: &Domain, source: &Source) -> Result<Form> {
    let (device, lacks) = (domain.device(), |form: &str| {
        Err(Error::unsupported(format!("the source has no {form}")))
    });
    if device.info().is_host() {
        let closures = source.closures.clone();
        return if closures.is_empty() { lacks("host closure") } else { Ok(Form::Host(closures)) };
    }
    let compiler = compiler(&device.connection)?;
    let names: Vec<_> = compiler.languages().iter().map(Language::name).collect();
    let mut outcome = lacks(&names.join(" or "));
    for &language in compiler.languages() {
        let Some(code) = source.code(language)? else { continue };
        let compile = |code: &_| device.connection.watch(compiler.compile(code));
        outcome = device.builds.get_or_build(code, compile).map(Form::Device);
        if !matches!(outcome, Err(Error::Unavailable { .. })) {
            break;
        }
    }
    outcome
}

impl Program {
    /// Builds the form of `source` that suits `domain`, and runs nothing.
    ///
    /// What the compiler refuses is [`Error::Build`], with its log. The error is `Unsupported` if the
    /// source lacks that form or the backend has no compiler, and `Unavailable` for CUDA C without
    /// NVRTC.
    pub fn build(domain: &Domain, source: &Source) -> Result<Program> {
        let form = build_form(domain, source).map_err(|error| domain.with_site("build", error))?;
        Ok(Self { form, domain: domain.clone() })
    }

    /// The built code, for [`Program::from_binary`]. A host program has none.
    ///
    /// PoCL compiles again to export, so there it is `InvalidArgument` once a header has changed.
    pub fn binary(&self) -> Result<Vec<u8>> {
        let connection = &self.domain.device().connection;
        let packed = match &self.form {
            Form::Host(_) => Err(Error::unsupported("a closure has no binary")),
            Form::Device(build) => model_of(connection).and_then(|model| {
                let code = connection.watch(build.module.binary())?;
                Ok(binary::pack(&model, &build.signatures, &code))
            }),
        };
        packed.map_err(|error| self.domain.with_site("binary", error))
    }

    /// Loads what [`Program::binary`] gave, in any process, under this release or an earlier one.
    /// Bytes that are damaged, or were built for another model of device, are `InvalidArgument`.
    ///
    /// # Safety
    ///
    /// The bytes must not be forged. Drivers trust a binary, and some run parts of it as they load
    /// it; the checksum finds accidents only.
    pub unsafe fn from_binary(domain: &Domain, bytes: &[u8]) -> Result<Program> {
        let connection = &domain.device().connection;
        let loaded = compiler(connection).and_then(|compiler| {
            let (signatures, code) = binary::unpack(&model_of(connection)?, bytes)?;
            // SAFETY: the checksum holds, so by the caller's condition a driver wrote the code.
            let module = connection.watch(unsafe { compiler.load(code) })?;
            Ok(Form::Device(Arc::new(Build::new(module, signatures, String::new()))))
        });
        let form = loaded.map_err(|error| domain.with_site("from_binary", error))?;
        Ok(Self { form, domain: domain.clone() })
    }

    /// The kernel of this name. Otherwise `InvalidArgument`, which lists the names.
    ///
    /// A C++ kernel is found as `blur` or `image::blur`, or by its mangled symbol. A name that fits
    /// several kernels is refused.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        Kernel::of(self, name).map_err(|error| self.domain.with_site("kernel", error))
    }

    /// The names of its kernels, sorted.
    pub fn kernel_names(&self) -> Vec<&str> {
        let mut names: Vec<_> = match &self.form {
            Form::Host(closures) => closures.keys().map(String::as_str).collect(),
            Form::Device(build) => build.names.iter().map(String::as_str).collect(),
        };
        names.sort_unstable();
        names
    }

    /// The domain that it was built for. Its kernels serve every domain of that device.
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// What the compiler said, such as warnings.
    pub fn log(&self) -> &str {
        match &self.form {
            Form::Host(_) => "",
            Form::Device(build) => &build.log,
        }
    }
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        self.domain == other.domain
            && match (&self.form, &other.form) {
                (Form::Device(ours), Form::Device(theirs)) => Arc::ptr_eq(ours, theirs),
                (Form::Host(ours), Form::Host(theirs)) => Arc::ptr_eq(ours, theirs),
                _ => false,
            }
    }
}

impl Eq for Program {}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Program({:?} on {})", self.kernel_names(), self.domain)
    }
}
