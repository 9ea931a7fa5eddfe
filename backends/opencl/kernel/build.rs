//! Building a program from source, and building it again for an export.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use cl3::ext::*;

use super::{
    Context, Program,
    typedefs::{self, Types},
};
use crate::{
    Error, Result,
    driver::{
        Quirks,
        kernel::{self, Build, Code, Headers, options::include_folder},
    },
};

/// How PoCL exports a program.
///
/// It makes a binary by packing the program's cache folder, and crashes if a launch writes there
/// meanwhile. So we export a twin: a second build, with a cache folder of its own.
pub(super) enum Twin {
    /// It is built at the export, if the headers are still the same.
    Later(Code),
    /// It was built with the program, because a change to the headers would not be noticed.
    Built(Box<Program>),
}

/// A definition that makes a build miss the driver's cache.
fn unique_definition() -> String {
    format!("-DMEMDOM_BUILD_{:x}", RandomState::new().hash_one(std::process::id()))
}

/// Source and options in the form that a driver takes.
#[derive(Default)]
struct Input {
    /// The definitions whose values have spaces, at which drivers would split an option.
    prelude: String,
    options: String,
    /// The folders that the options name by their descriptors.
    #[cfg(target_os = "linux")]
    open_folders: Vec<std::fs::File>,
    /// A folder that is in quotes, which not every driver understands.
    quoted_folder: Option<String>,
}

impl Input {
    fn new(context: &Context, code: &Code) -> Result<Self> {
        let mut input = Self { options: "-cl-kernel-arg-info".to_owned(), ..Self::default() };
        for option in &code.options {
            let has_space = |value: &&str| value.contains(char::is_whitespace);
            let definition = option.strip_prefix("-D").map(str::trim).filter(has_space);
            if let Some(folder) = include_folder(option).filter(has_space) {
                input.include(context, folder)?;
            } else if let Some((name, value)) = definition.and_then(|text| text.split_once('='))
                && !option.contains('"')
            {
                input.prelude += &format!("#define {name} {}\n#line 1\n", value.replace('\n', " "));
            } else {
                input.add(option);
            }
        }
        Ok(input)
    }

    fn add(&mut self, option: &str) {
        self.options.extend([" ", option]);
    }

    /// Adds a folder whose path has a space.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    fn include(&mut self, context: &Context, folder: &str) -> Result<()> {
        // PoCL finds nothing in a quoted folder, so it gets a path without a space.
        #[cfg(target_os = "linux")]
        if context.is_pocl() {
            if let Ok(open) = std::fs::File::open(format!("{folder}/.")) {
                self.add(&format!("-I/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&open)));
                self.open_folders.push(open);
            }
            return Ok(());
        }
        if folder.contains('"') {
            return Err(Error::invalid(format!(
                "no OpenCL option can hold the folder {folder:?}, which has both a space and a \
                 quote; rename it, or link to it"
            )));
        }
        self.add(&format!("-I \"{folder}\""));
        self.quoted_folder = Some(folder.to_owned());
        Ok(())
    }

    /// Adds advice to a build error that a quoted folder may have caused.
    fn explain(&self, error: Error) -> Error {
        let reason = error.reason();
        let is_suspect = reason.contains("not found") || reason.contains("INVALID_BUILD_OPTIONS");
        let Some(folder) = self.quoted_folder.as_ref().filter(|_| is_suspect) else { return error };
        let advice = format!(
            "Some drivers cannot search a folder whose path has a space, such as {folder:?}. \
             Link to it from a path without one."
        );
        kernel::with_advice(error, &advice)
    }
}

impl Context {
    pub(super) fn is_pocl(&self) -> bool {
        self.ask(CL_DEVICE_VERSION).text().is_ok_and(|all| all.to_lowercase().contains("pocl"))
    }
}

impl Program {
    /// Builds `code` with one more option.
    pub(super) fn compile(context: &Arc<Context>, code: &Code, option: &str) -> Result<Self> {
        let mut input = Input::new(context, code)?;
        input.add(option);
        // Drivers keep builds on disk, and only PoCL is known to notice an edited header.
        match code.headers {
            Headers::None => {}
            _ if context.is_pocl() => {}
            Headers::Hashed(hash) => input.add(&format!("-DMEMDOM_HEADERS_{hash:x}")),
            Headers::Unknown => input.add(&unique_definition()),
        }
        let text = [&*input.prelude, &code.text].concat();
        Self::from_text(context, &text, input.options.trim()).map_err(|error| input.explain(error))
    }

    /// Builds a user's code, and describes its kernels.
    pub(super) fn from_source(
        context: &Arc<Context>,
        code: &Code,
        quirks: &Quirks,
    ) -> Result<Build> {
        let mut program = Self::compile(context, code, "")?;
        let mut log = program.log.clone();
        let (mut code, mut open, needs_plain) =
            (code.clone(), Vec::new(), quirks.needs_plain_objects);
        let mut signatures = program.signatures(|declaration| {
            let parameter = declaration.parameter(&Types::new(), needs_plain);
            open.extend(declaration.plain_type().is_none().then_some(declaration));
            parameter
        })?;
        match (!open.is_empty()).then(|| typedefs::resolve(context, &code, &open)) {
            Some(Ok(types)) => {
                if let Some(plain) = typedefs::with_plain_objects(&code, &open, &types)
                    && let Ok(rebuilt) = Self::compile(context, &plain, "-w")
                {
                    (program, code) = (rebuilt, plain);
                }
                signatures = program.signatures(|it| it.parameter(&types, needs_plain))?;
            }
            Some(Err(error)) => {
                log += "\nOnly the driver checks arguments whose type is a typedef: ";
                log += &error.reason();
            }
            None => {}
        }
        program.twin = match code.headers {
            _ if !context.is_pocl() => None,
            Headers::Unknown => Some(Twin::Built(Box::new(program.build_twin(&code)?))),
            _ => Some(Twin::Later(code)),
        };
        Ok(Build::new(Arc::new(program), signatures, log))
    }

    fn build_twin(&self, code: &Code) -> Result<Self> {
        Self::compile(&self.context, code, &format!("-w {}", unique_definition()))
    }

    /// The driver's binary of the code that this program runs.
    pub(super) fn export(&self) -> Result<Vec<u8>> {
        match &self.twin {
            None => self.own_binary(),
            Some(Twin::Built(twin)) => twin.own_binary(),
            Some(Twin::Later(code)) => {
                let twin = self.build_twin(code);
                if Headers::read(&code.text, &code.options) != code.headers {
                    return Err(Error::invalid(
                        "a header has changed since the program was built, and this driver \
                         compiles again to export; build the program again first",
                    ));
                }
                twin?.own_binary()
            }
        }
    }
}
