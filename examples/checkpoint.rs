//! Loads a safetensors checkpoint into `Domain::preferred()`, one handle a tensor, and checks it.
//!
//! Usage: `checkpoint FILE`

use std::{collections::BTreeMap, error::Error, fs::File, time::Instant};

use memdom::{Domain, MemoryHandle};
use safetensors::SafeTensors;

type Tensors = BTreeMap<String, MemoryHandle>;

/// `bytes` is the file, mapped. Only its header is read through the map.
fn load(domain: &Domain, file: &File, bytes: &[u8]) -> Result<Tensors, Box<dyn Error>> {
    let (header_len, header) = SafeTensors::read_metadata(bytes)?;
    let data_start = size_of::<u64>() + header_len;
    let mut tensors = Tensors::new();
    for (name, info) in header.tensors() {
        let (start, end) = info.data_offsets;
        let mut handle = domain.create(end - start)?;
        handle.load(0, file, (data_start + start) as u64..(data_start + end) as u64)?;
        tensors.insert(name, handle);
    }
    Ok(tensors)
}

fn main() -> Result<(), Box<dyn Error>> {
    let file = File::open(std::env::args_os().nth(1).ok_or("usage: checkpoint FILE")?)?;
    // SAFETY: nothing may change the checkpoint while this program runs.
    let bytes = unsafe { memmap2::Mmap::map(&file) }?;
    let domain = Domain::preferred()?;

    let mut tensors = Tensors::new();
    for pass in ["first load", "again, with recycled memory"] {
        tensors.clear();
        let start = Instant::now();
        tensors = load(&domain, &file, &bytes)?;
        let seconds = start.elapsed().as_secs_f64();
        let total: usize = tensors.values().map(MemoryHandle::len).sum();
        println!(
            "{domain}, {pass}: {} tensors, {total} bytes in {:.1} ms, {:.1} GB/s",
            tensors.len(),
            seconds * 1e3,
            total as f64 / seconds / 1e9,
        );
    }

    for (name, expected) in SafeTensors::deserialize(&bytes)?.iter() {
        assert!(*tensors[name].map(..)? == *expected.data(), "{name:?} differs from the file");
    }
    println!("every tensor matches the file");
    Ok(())
}
