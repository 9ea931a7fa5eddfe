//! A cudarc program that takes up memdom step by step.

use cudarc::driver::CudaContext;
use memdom::{
    Buffer, Domain, Queue,
    cuda::{FastRead, FastWrite},
};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // cudarc would panic without a driver; this says what is missing.
    Domain::open("cuda:0")?;
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let data: Vec<u32> = (0..1 << 24).collect();

    // The slice stays cudarc's, and only its transfers change.
    let mut slice = stream.alloc_zeros::<u32>(data.len())?;
    slice.fast_write(0, &data)?;
    assert!(slice.fast_to_vec()? == data);

    // The slice becomes a buffer, and the stream a queue.
    let mut source = Buffer::from_cudarc(slice).map_err(|(error, _slice)| error)?;
    let queue = Queue::from_cudarc(&stream)?;
    source.fill_on(&queue, ..2, &[7])?;

    // Guards go wherever cudarc takes a slice: to copies, to kernels and to cuBLAS.
    let mut copy = Buffer::<u32>::new(queue.domain(), data.len())?;
    stream.memcpy_dtod(&source.on_stream(&stream)?, &mut copy.on_stream_mut(&stream)?)?;
    println!("{:?}", &copy.map(..4)?[..]);
    Ok(())
}
