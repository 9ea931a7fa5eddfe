//! A double-buffered round trip: while one chunk goes up, the one before comes down.
//!
//! Usage: `overlap [MiB]`. It runs in `Domain::preferred()`, and prints the overlap that it got.

use std::{error::Error, time::Instant};

use memdom::{Domain, Event, Times};

const CHUNK: usize = 16 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let mib: usize = std::env::args().nth(1).map_or(Ok(512), |text| text.parse())?;
    let len = mib.checked_mul(1 << 20).filter(|&len| len > 0).ok_or("the size is out of range")?;
    let domain = Domain::preferred()?;
    let (up, down) = (domain.timed_queue()?, domain.timed_queue()?);

    let (mut input, mut output) = (domain.pinned().create(len)?, domain.pinned().create(len)?);
    fastrand::fill(&mut input.map_overwrite(..)?);
    output.fill(.., &[0xFF])?;
    let mut buffers = [domain.create(CHUNK)?, domain.create(CHUNK)?];

    let start = Instant::now();
    let mut events = Vec::new();
    for (turn, at) in (0..len).step_by(CHUNK).enumerate() {
        // No wait lists: each buffer remembers the work on it, and orders the two queues.
        let (buffer, size) = (&mut buffers[turn % 2], CHUNK.min(len - at));
        events.push(up.copy(buffer, 0, &input, at..at + size)?);
        events.push(down.copy(&mut output, at, buffer, ..size)?);
    }
    up.finish()?;
    down.finish()?;
    let seconds = start.elapsed().as_secs_f64();
    assert!(*output.map(..)? == *input.map(..)?, "the bytes came back changed");

    let times: Vec<Times> = events.iter().filter_map(Event::times).collect();
    let busy: f64 = times.iter().map(|times| (times.end - times.start).as_secs_f64()).sum();
    println!(
        "{domain}: {mib} MiB up and down in {:.1} ms, {:.1} GB/s; {:.2} transfers ran at once on average",
        seconds * 1e3,
        2.0 * len as f64 / seconds / 1e9,
        busy / seconds,
    );
    Ok(())
}
