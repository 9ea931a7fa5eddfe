//! A user's program, which `scripts/check-crate` builds against the crate as it is published.

use memdom::{Buffer, Domain, MemoryHandle};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let domains = Domain::all();
    for domain in &domains {
        let mut handle =
            MemoryHandle::from_owner(b"....from outside".to_vec()).to_domain(domain)?;
        domain.queue()?.fill(&mut handle, ..4, b"ab")?;
        handle.move_to(&Domain::preferred()?)?;
        assert_eq!(handle.to_vec()?, b"ababfrom outside");
        assert_eq!(Buffer::from_slice(domain, &[1.5f32])?.to_vec()?, [1.5]);
    }

    // This compiles only if the program's cudarc is memdom's too.
    #[cfg(feature = "own-cudarc")]
    if Domain::open("cuda:0").is_ok() {
        use memdom::cuda::{FastRead, FastWrite};
        let mut slice = cudarc::driver::CudaContext::new(0)?.default_stream().alloc_zeros(2)?;
        slice.fast_write(1, &[7u32])?;
        assert_eq!(slice.fast_to_vec()?, [0, 7]);
    }
    println!("{} domains work", domains.len());
    Ok(())
}
