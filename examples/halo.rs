//! Ranks in different domains share a heat stencil, exchange its halo, and check the result
//! against a single process's. Rank `i` takes the `i`th domain, or else the preferred one:
//!
//! ```sh
//! cargo build --features mpi --example halo
//! mpiexec -n 2 target/debug/examples/halo cuda,opencl,host host
//! ```

use std::ops::Range;

use memdom::{
    Buffer, Domain,
    mpi::{
        self,
        mpi::{Threading, initialize_with_threading, traits::Communicator},
    },
};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const WIDTH: usize = 257;
const ROWS_PER_RANK: usize = 24;
const STEPS: usize = 40;

/// Rows of the whole grid, whose first and last rows and columns never change.
fn start(rows: Range<usize>) -> Vec<f32> {
    let heat = |cell: usize| f32::from(u8::try_from(cell * cell % 251).unwrap_or(0));
    (rows.start * WIDTH..rows.end * WIDTH).map(heat).collect()
}

/// Sets each inner cell to the mean of its four neighbours.
fn step(grid: &mut [f32]) {
    let old = grid.to_vec();
    for cell in (WIDTH..grid.len() - WIDTH).filter(|cell| (1..WIDTH - 1).contains(&(cell % WIDTH)))
    {
        grid[cell] = (old[cell - 1] + old[cell + 1] + old[cell - WIDTH] + old[cell + WIDTH]) / 4.0;
    }
}

fn bytes_of_row(row: usize) -> Range<usize> {
    let size = WIDTH * size_of::<f32>();
    row * size..(row + 1) * size
}

/// Runs this rank's strip in `domain`, and fails unless it ends as a single process's does.
pub fn run(world: &impl Communicator, domain: &Domain) -> Outcome<()> {
    let (rank, first) = (world.rank(), usize::try_from(world.rank())? * ROWS_PER_RANK);
    // One halo row lies on each side of the rank's own.
    let rows = first..first + ROWS_PER_RANK + 2;
    let mut strip = Buffer::from_slice(domain, &start(rows.clone()))?;
    let mut neighbours = [(rank - 1, 1, 0), (rank + 1, ROWS_PER_RANK, ROWS_PER_RANK + 1)];
    if rank % 2 == 0 {
        // Pairs exchange at the same time, and not one after another.
        neighbours.reverse();
    }

    for _ in 0..STEPS {
        let mut cells = strip.map_mut(..)?;
        step(&mut cells);
        cells.finish()?;
        for (other, edge, halo) in
            neighbours.into_iter().filter(|n| (0..world.size()).contains(&n.0))
        {
            // A send may block until it is received, so the lower rank goes first.
            for sends in [rank < other, rank > other] {
                match sends {
                    true => mpi::send(strip.as_handle(), bytes_of_row(edge), world, other, 0)?,
                    false => {
                        mpi::receive(strip.as_handle_mut(), bytes_of_row(halo), world, other, 0)?
                    }
                }
            }
        }
    }

    let mut whole = start(0..usize::try_from(world.size())? * ROWS_PER_RANK + 2);
    (0..STEPS).for_each(|_| step(&mut whole));
    if strip.to_vec()? != whole[rows.start * WIDTH..rows.end * WIDTH] {
        return Err(format!("rank {rank} in {domain} differs from a single process").into());
    }
    println!("rank {rank} in {domain}: the same as a single process after {STEPS} steps");
    Ok(())
}

fn main() {
    let Some((universe, _)) = initialize_with_threading(Threading::Funneled) else { return };
    let world = universe.world();
    let name = usize::try_from(world.rank()).ok().and_then(|rank| std::env::args().nth(rank + 1));
    let domain = name.map_or_else(Domain::preferred, |name| Domain::open(&name));
    if let Err(error) = domain.map_err(Into::into).and_then(|domain| run(&world, &domain)) {
        eprintln!("{error}");
        // The other ranks would wait for this one.
        world.abort(1);
    }
}
