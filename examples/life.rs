//! Conway's Game of Life on the preferred domain. Writes the last generation to `life.png`.
//!
//! `MEMDOM_DOMAIN=svm-fine cargo run --release --example life` picks another domain. The picture
//! is the same in all of them.

use std::{error::Error, fs::File, io::BufWriter, time::Instant};

use memdom::{Arg, Buffer, Domain, Kernel, Source};

const SIDE: u32 = 256;
const CELLS: usize = (SIDE * SIDE) as usize;
const GENERATIONS: u32 = 100;

/// The same in OpenCL C and CUDA C. `boards` holds two boards, which swap roles with each pass.
const STEP: &str = "
    unsigned from = pass % 2 * side * side, to = side * side - from, around = 0;
    for (unsigned row = y + side - 1; row <= y + side + 1; row++)
        for (unsigned column = x + side - 1; column <= x + side + 1; column++)
            around += boards[from + row % side * side + column % side];
    boards[to + y * side + x] = around == 3 || (around == 4 && boards[from + y * side + x]);
";

fn source() -> Source {
    Source::new()
        .opencl(format!(
            "kernel void life(global uchar *boards, uint side, uint pass) {{
                uint x = get_global_id(0), y = get_global_id(1);
                {STEP}
            }}"
        ))
        .cuda(format!(
            r#"extern "C" __global__ void life(unsigned char *boards, unsigned side, unsigned pass) {{
                unsigned x = blockIdx.x * blockDim.x + threadIdx.x;
                unsigned y = blockIdx.y * blockDim.y + threadIdx.y;
                {STEP}
            }}"#
        ))
        .host("life", |call| {
            let (even, odd) = call.output::<u8>(0)?.split_at(CELLS);
            let (from, to) = if call.value::<u32>(2)? % 2 == 0 { (even, odd) } else { (odd, even) };
            let side = SIDE as usize;
            let near = |at: usize| [(at + side - 1) % side, at, (at + 1) % side];
            for [x, y, _] in call.items() {
                let mut around = 0;
                for row in near(y) {
                    for column in near(x) {
                        around += from[row * side + column].get();
                    }
                }
                let alive = around == 3 || (around == 4 && from[y * side + x].get() == 1);
                to[y * side + x].set(alive.into());
            }
            Ok(())
        })
}

/// A fixed start, in which about a third of the cells are alive.
fn soup() -> Vec<u8> {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    let states = std::iter::successors(Some(1), next);
    states.take(CELLS).map(|state| (state < u32::MAX / 3).into()).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let choice = Kernel::first_of(&[Domain::preferred()?, Domain::host()], &source(), "life")?;
    for (_, why) in &choice.passed_over {
        eprintln!("passed over: {why}");
    }
    let (life, side) = (choice.kernel, SIDE as usize);
    let domain = life.domain();

    let mut boards = Buffer::<u8>::new(domain, 2 * CELLS)?;
    boards.write(0, &soup())?;

    let (queue, start) = (domain.queue()?, Instant::now());
    let arguments = [Arg::write(&mut boards), Arg::value(SIDE), Arg::pass()];
    // SAFETY: each item reads one board, and writes its own cell of the other.
    unsafe { queue.launch_passes(&life, [side, side], arguments, GENERATIONS) }?.wait()?;
    let elapsed = start.elapsed();

    let mut board = vec![0; CELLS];
    boards.read(GENERATIONS as usize % 2 * CELLS, &mut board)?;
    let pixels: Vec<u8> = board.iter().map(|&alive| if alive == 1 { 0 } else { 255 }).collect();
    let mut png =
        png::Encoder::new(BufWriter::new(File::create("life.png")?), SIDE, SIDE).write_header()?;
    png.write_image_data(&pixels)?;
    png.finish()?;

    let alive = board.iter().filter(|&&alive| alive == 1).count();
    println!("{GENERATIONS} generations on {domain} in {elapsed:.1?}: {alive} cells, in life.png");
    Ok(())
}
