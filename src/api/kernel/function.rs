//! One kernel of a program.
#![forbid(unsafe_code)]

use std::{fmt, sync::Arc};

use super::{Program, Source, program::Form};
use crate::{
    Domain, Error, Result,
    base::Unforked,
    driver::kernel::{Signature, c_string, names},
    ops::launch::{Body, Executable, host},
};

/// One function of a [`Program`], for [`Queue::launch`](crate::Queue::launch). It holds no
/// arguments, so any number of threads can launch it at once. Cheap to clone.
///
/// [`Queue::launch`](crate::Queue::launch) has an example.
#[derive(Clone)]
pub struct Kernel {
    pub(super) executable: Arc<Executable>,
    program: Program,
}

/// What [`Kernel::first_of`] chose.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// The kernel, in the first domain where it built.
    pub kernel: Kernel,
    /// Each domain before that one, with the error that its build gave.
    pub passed_over: Vec<(Domain, Error)>,
}

impl Kernel {
    /// [`Program::build`], then [`Program::kernel`].
    pub fn build(domain: &Domain, source: &Source, name: &str) -> Result<Kernel> {
        Program::build(domain, source)?.kernel(name)
    }

    /// Builds the kernel in the first of `domains` where that works. If there is none, the error is
    /// `Unavailable`, with each reason.
    ///
    /// ```
    /// use memdom::{Domain, Kernel, Source};
    ///
    /// let source = Source::new().host("idle", |_| Ok(()));
    /// let choice = Kernel::first_of(&[Domain::preferred()?, Domain::host()], &source, "idle")?;
    /// for (_, why) in &choice.passed_over {
    ///     println!("{why}");
    /// }
    /// assert_eq!(choice.kernel.domain(), &Domain::host());
    /// # Ok::<(), memdom::Error>(())
    /// ```
    pub fn first_of(domains: &[Domain], source: &Source, name: &str) -> Result<Choice> {
        let mut passed_over = Vec::new();
        for domain in domains {
            match Self::build(domain, source, name) {
                Ok(kernel) => return Ok(Choice { kernel, passed_over }),
                Err(error) => passed_over.push((domain.clone(), error)),
            }
        }
        let reasons: Vec<_> = passed_over.iter().map(|(_, error)| error.to_string()).collect();
        let names: Vec<_> = domains.iter().map(Domain::name).collect();
        Err(match domains {
            [] => Error::invalid("the list of domains is empty").at("first_of", "no domain", None),
            _ => Error::unavailable(reasons.join("; ")).at("first_of", &names.join(","), None),
        })
    }

    pub(super) fn of(program: &Program, name: &str) -> Result<Self> {
        let missing = || {
            Error::invalid(format!(
                "there is no kernel {name:?}, only {:?}",
                program.kernel_names()
            ))
        };
        let (body, signature, limits) = match &program.form {
            Form::Host(closures) => {
                let closure = closures.get(name).ok_or_else(missing)?.clone();
                let signature =
                    Signature { name: name.to_owned(), parameters: vec![], required_group: None };
                (Body::Host(closure), signature, host::LIMITS)
            }
            Form::Device(build) => {
                let at = names::find(&build.signatures, name)?.ok_or_else(missing)?;
                let connection = &program.domain().device().connection;
                connection.check()?;
                let mut signature = build.signatures[at].clone();
                let symbol = std::mem::replace(&mut signature.name, build.names[at].clone());
                let function = Arc::clone(&build.module).function(&c_string(&symbol));
                let (function, limits) = connection.watch(function)?;
                (Body::Device(Unforked::new(function)), signature, limits)
            }
        };
        let executable = Executable { body, signature, limits, domain: program.domain().clone() };
        Ok(Self { executable: Arc::new(executable), program: program.clone() })
    }

    /// Its name in the source.
    pub fn name(&self) -> &str {
        &self.executable.signature.name
    }

    /// The program that it belongs to.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The domain that it was built for. It serves every domain of that device.
    pub fn domain(&self) -> &Domain {
        self.program.domain()
    }

    /// The most items that a group can have. The host has no groups, and so no limit.
    pub fn largest_group(&self) -> usize {
        self.executable.limits.largest_group
    }

    /// The group size that its source demands, by `reqd_work_group_size` or PTX's `.reqntid`.
    pub fn required_group(&self) -> Option<[usize; 3]> {
        self.executable.signature.required_group
    }

    /// Groups run best at a multiple of this: the warp size, on CUDA.
    pub fn preferred_multiple(&self) -> usize {
        self.executable.limits.preferred_multiple
    }

    /// The bytes of local (on CUDA, shared) memory that each group uses, arguments aside.
    pub fn local_memory(&self) -> usize {
        self.executable.limits.local_memory
    }

    /// The bytes of private (on CUDA, local) memory that each item uses.
    pub fn private_memory(&self) -> usize {
        self.executable.limits.private_memory
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({:?} on {})", self.name(), self.domain())
    }
}
