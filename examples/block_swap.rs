//! Swaps scattered blocks of a paged cache out to pinned memory and back in, one call each way.

use std::{error::Error, ops::Range, time::Instant};

use memdom::Domain;

const BLOCK: usize = 32 << 10;
const BLOCKS: usize = 4000;
const SWAPPED: usize = 2000;

/// The byte ranges of some blocks, in no order.
fn some_blocks() -> Vec<Range<usize>> {
    let mut blocks: Vec<_> = (0..BLOCKS).map(|block| block * BLOCK..(block + 1) * BLOCK).collect();
    fastrand::shuffle(&mut blocks);
    blocks.truncate(SWAPPED);
    blocks
}

fn moves(to: &[Range<usize>], from: &[Range<usize>]) -> Vec<(usize, Range<usize>)> {
    to.iter().zip(from).map(|(to, from)| (to.start, from.clone())).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let domain = Domain::preferred()?;
    let mut contents = vec![0; BLOCKS * BLOCK];
    fastrand::fill(&mut contents);
    let (mut cache, mut swap) =
        (domain.create_from(&contents)?, domain.pinned().create(contents.len())?);

    for round in 1..=3 {
        // Blocks come back wherever there is room, not where they were.
        let [evicted, parked, restored] = [(); 3].map(|()| some_blocks());
        let (outward, inward) = (moves(&parked, &evicted), moves(&restored, &parked));
        let start = Instant::now();
        swap.copy_many_from(&cache, &outward)?;
        let out = start.elapsed();
        cache.copy_many_from(&swap, &inward)?;
        let [out, back] = [out, start.elapsed() - out]
            .map(|time| (SWAPPED * BLOCK) as f64 / time.as_secs_f64() / 1e9);
        println!(
            "{domain}, round {round}: {SWAPPED} blocks out at {out:.1} GB/s, back at {back:.1} GB/s"
        );

        let before = std::mem::replace(&mut contents, cache.to_vec()?);
        let mut pairs = restored.into_iter().zip(evicted);
        assert!(pairs.all(|(now, then)| contents[now] == before[then]), "a block changed");
    }
    Ok(())
}
