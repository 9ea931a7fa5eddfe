//! The types behind the names that a source defines.
//!
//! A driver gives a parameter's type as the source spells it. Only the compiler knows what such a
//! name stands for, so the source is built once more, with a kernel after it that writes the
//! answers. Only that kernel is launched.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    ptr,
    sync::Arc,
};

use cl3::ext::*;

use super::{Context, Program, cl, owned, signature::Declaration};
use crate::{
    Result,
    backends::opencl::library::enqueue,
    driver::kernel::{Code, Takes},
};

/// What a name stands for.
#[derive(Clone, Copy)]
pub(super) struct Type {
    pub(super) takes: Takes,
    /// The size of a value, or 0 where it is not known.
    pub(super) size: usize,
    /// The language's own spelling of an image or a sampler.
    pub(super) object: Option<&'static str>,
}

pub(super) type Types = BTreeMap<String, Type>;

const HAS_READ_WRITE: &str = "__OPENCL_C_VERSION__ == 200 || defined __opencl_c_read_write_images";

/// The types to compare with, each with the condition under which the compiler has it.
const CANDIDATES: [(&str, Takes, &str); 19] = [
    ("char", Takes::Integer, "1"),
    ("signed char", Takes::Integer, "1"),
    ("uchar", Takes::Integer, "1"),
    ("short", Takes::Integer, "1"),
    ("ushort", Takes::Integer, "1"),
    ("int", Takes::Integer, "1"),
    ("uint", Takes::Integer, "1"),
    ("long", Takes::Integer, "1"),
    ("ulong", Takes::Integer, "1"),
    ("float", Takes::Float, "1"),
    ("double", Takes::Float, "defined cl_khr_fp64"),
    ("sampler_t", Takes::Sampler, "defined __IMAGE_SUPPORT__"),
    ("queue_t", Takes::Other, "defined __opencl_c_device_enqueue"),
    ("image2d_t", Takes::Image2d, "1"),
    ("image3d_t", Takes::Image3d, "1"),
    ("__write_only image2d_t", Takes::WrittenImage2d, "1"),
    ("__write_only image3d_t", Takes::WrittenImage3d, "defined cl_khr_3d_image_writes"),
    ("__read_write image2d_t", Takes::WrittenImage2d, HAS_READ_WRITE),
    ("__read_write image3d_t", Takes::WrittenImage3d, HAS_READ_WRITE),
];

/// What goes between the source and the answers. Older compilers define an extension's macro, and
/// still refuse its types until it is enabled.
const PROBE_START: &str = r#"

#pragma clang diagnostic ignored "-Weverything"
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#ifdef cl_khr_3d_image_writes
#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
#endif
#ifdef __cplusplus
#define MEMDOM_SAME __is_same
#else
#define MEMDOM_SAME __builtin_types_compatible_p
#endif
__kernel void memdom_types(__global unsigned int *memdom_answers) {
"#;

/// A type's position among the candidates, counted from 1 with 0 for none, and its size.
type Answer = [u32; 2];

/// The statements that write the answer about the type `name`.
fn question(name: &str, is_image: bool) -> String {
    let mut text = "*memdom_answers++ =\n".to_owned();
    for (number, (plain, _, condition)) in (1..).zip(CANDIDATES) {
        if plain.contains("image") == is_image {
            _ = writeln!(
                text,
                "#if {condition}\nMEMDOM_SAME({name}, {plain}) ? {number} :\n#endif"
            );
        }
    }
    let size = if is_image { "0".to_owned() } else { format!("sizeof({name})") };
    text + &format!("0;\n*memdom_answers++ = {size};\n")
}

/// Builds `code` with the questions, and runs them.
fn ask(context: &Arc<Context>, code: &Code, names: &BTreeSet<(&str, bool)>) -> Result<Vec<Answer>> {
    let questions: String = names.iter().map(|&(name, image)| question(name, image)).collect();
    let text = [&code.text, PROBE_START, &questions, "}\n"].concat();
    let program = Program::compile(context, &Code { text, ..code.clone() }, "")?;
    let (kernel, queue) = (program.create_kernel(c"memdom_types")?, context.queue(false)?);
    let mut answers = vec![Answer::default(); names.len()];
    let (len, to) = (size_of_val(&*answers), super::Enqueue::blocking(queue.raw()));
    // SAFETY: the objects are live. The kernel's one item fills the buffer, which is as long as
    // `answers`, and the read blocks.
    unsafe {
        let buffer = owned!(
            clCreateBuffer(context.raw(), CL_MEM_WRITE_ONLY, len, ptr::null_mut()),
            clReleaseMemObject
        )?;
        let (mem, kernel) = (buffer.raw(), kernel.raw());
        cl!(clSetKernelArg(kernel, 0, size_of::<cl_mem>(), (&raw const mem).cast()))?;
        enqueue!(to, clEnqueueNDRangeKernel(kernel, 1, ptr::null(), &1, &1))?;
        enqueue!(to, clEnqueueReadBuffer(mem, CL_TRUE, 0, len, answers.as_mut_ptr().cast()))?;
    }
    Ok(answers)
}

impl From<Answer> for Type {
    fn from([position, size]: Answer) -> Self {
        let size = size as usize;
        match (position as usize).checked_sub(1).and_then(|position| CANDIDATES.get(position)) {
            Some(&(_, takes @ (Takes::Integer | Takes::Float), _)) => {
                Self { takes, size, object: None }
            }
            Some(&(plain, takes, _)) => Self { takes, size: 0, object: Some(plain) },
            None => Self { takes: Takes::Bytes, size, object: None },
        }
    }
}

/// The types of parameters that the driver gives only a `typedef` name for.
///
/// The questions need a built-in function of Clang, so they fail with any other compiler.
pub(super) fn resolve(context: &Arc<Context>, code: &Code, open: &[Declaration]) -> Result<Types> {
    let open: BTreeSet<_> =
        open.iter().map(|it| (&*it.type_name, it.has_access_qualifier())).collect();
    let answers = ask(context, code, &open)?.into_iter().map(Type::from);
    let types = open.into_iter().zip(answers);
    // A pipe has an access qualifier too, and is described by the type of its items.
    let known = types.filter(|((_, is_image), found)| !is_image || found.object.is_some());
    Ok(known.map(|((name, _), found)| (name.to_owned(), found)).collect())
}

/// The code with the language's own types for image and sampler parameters, if that changes it.
/// PoCL knows these parameters by their types' names, and would take any other for plain data.
pub(super) fn with_plain_objects(code: &Code, open: &[Declaration], types: &Types) -> Option<Code> {
    let objects: BTreeMap<_, _> = open
        .iter()
        .filter_map(|it| Some(((&*it.type_name, &*it.name), types.get(&it.type_name)?.object?)))
        .collect();
    let text = Some(&code.text).filter(|_| !objects.is_empty())?;
    // Each piece is a word, perhaps empty, and the one character that ends it.
    let ends_word = |c: char| !c.is_alphanumeric() && c != '_';
    let pieces: Vec<_> = text.split_inclusive(ends_word).collect();
    let mut plain = String::new();
    for (at, piece) in pieces.iter().enumerate() {
        let word = piece.trim_end();
        let mut later = pieces[at + 1..].iter().filter(|next| !matches!(next.trim(), "" | "const"));
        let object = types
            .contains_key(word)
            .then(|| later.next())
            .flatten()
            .and_then(|next| objects.get(&(word, next.trim_end_matches(ends_word))));
        plain.extend([object.map_or(word, |object| object), &piece[word.len()..]]);
    }
    (plain != *text).then(|| Code { text: plain, ..code.clone() })
}
