//! An exported program: a header of text, a NUL, the driver's own binary, and a checksum.
//!
//! Drivers crash on a binary that is cut short, and need not describe a loaded one's parameters.

use std::fmt::Write;

use super::backend::{Parameter, Signature, Takes};
use crate::{Error, Result, driver::DeviceInfo};

const MAGIC: &str = "memdom program 1\n";

/// A position here is the number in the header.
const KINDS: [Takes; 12] = {
    use Takes::*;
    [
        Pointer,
        PointerOrInteger,
        Integer,
        Float,
        Bytes,
        Local,
        Sampler,
        Image2d,
        Image3d,
        WrittenImage2d,
        WrittenImage3d,
        Other,
    ]
};

/// FNV-1a, which is the same in every build.
fn checksum(bytes: &[u8]) -> [u8; 8] {
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix).to_le_bytes()
}

fn model(device: &DeviceInfo) -> String {
    format!("{:?} under {:?}", device.name, device.api)
}

pub(super) fn pack(device: &DeviceInfo, signatures: &[Signature], code: &[u8]) -> Vec<u8> {
    let mut header = format!("{MAGIC}{}", model(device));
    for Signature { name, parameters, required_group } in signatures {
        let [x, y, z] = required_group.unwrap_or_default();
        _ = write!(header, "\n{x} {y} {z} {name}");
        for Parameter { takes, size, declaration } in parameters {
            let kind = KINDS.iter().take_while(|&kind| kind != takes).count();
            _ = write!(header, "\t{kind} {size} {}", declaration.escape_debug());
        }
    }
    let mut bytes = [header.as_bytes(), &[0], code].concat();
    bytes.extend(checksum(&bytes));
    bytes
}

pub(super) fn unpack<'a>(
    device: &DeviceInfo,
    bytes: &'a [u8],
) -> Result<(Vec<Signature>, &'a [u8])> {
    if !bytes.starts_with(MAGIC.as_bytes()) {
        return Err(Error::invalid("the bytes do not come from this version's Program::binary"));
    }
    let parse = || {
        let (body, _) = bytes.split_last_chunk().filter(|(body, sum)| checksum(body) == **sum)?;
        let header = std::ffi::CStr::from_bytes_until_nul(body).ok()?.to_str().ok()?;
        let mut lines = header.lines().skip(1);
        let built_for = lines.next()?;
        Some((built_for, lines.map(signature).collect::<Option<_>>()?, &body[header.len() + 1..]))
    };
    let (built_for, signatures, code) =
        parse().ok_or_else(|| Error::invalid("the binary is damaged or cut short"))?;
    if built_for != model(device) {
        let (theirs, ours) = (built_for.replace(char::is_control, "?"), model(device));
        return Err(Error::invalid(format!("the binary is for {theirs}, and this is {ours}")));
    }
    Ok((signatures, code))
}

/// `N` numbers, and the rest of the field.
fn numbers<const N: usize>(mut field: &str) -> Option<([usize; N], String)> {
    let mut numbers = [0; N];
    for number in &mut numbers {
        let (first, rest) = field.split_once(' ')?;
        (*number, field) = (first.parse().ok()?, rest);
    }
    Some((numbers, field.to_owned()))
}

fn signature(line: &str) -> Option<Signature> {
    let mut fields = line.split('\t');
    let (group, name) = numbers(fields.next()?)?;
    let parameter = |field| {
        let ([kind, size], declaration) = numbers(field)?;
        Some(Parameter { takes: *KINDS.get(kind)?, size, declaration })
    };
    Some(Signature {
        name,
        parameters: fields.map(parameter).collect::<Option<_>>()?,
        required_group: (group != [0; 3]).then_some(group),
    })
}
