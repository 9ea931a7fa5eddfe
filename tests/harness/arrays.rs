//! ndarray's views, however they are transposed, stepped, reversed or broadcast. The model is
//! ndarray's own iterator, which goes in logical order.

use bytemuck::cast_slice;
use fastrand::Rng;
use libtest_mimic::Trial;
use memdom::{
    Buffer, Domain, Error,
    testing::{Sandbox, witness},
};
use ndarray::{ArrayD, ArrayViewMutD, Axis, Slice};

use crate::support::{Outcome, in_each_domain};

/// The same seed picks the same items of any array of one shape.
fn contort(array: &mut ArrayD<u16>, seed: u64) -> ArrayViewMutD<'_, u16> {
    let (mut rng, mut view) = (Rng::with_seed(seed), array.view_mut());
    for axis in (0..view.ndim()).map(Axis) {
        let start = rng.isize(0..=1).min(view.len_of(axis).cast_signed());
        let step = [1, 1, 1, -1, -1, 2, -2, 3][rng.usize(..8)];
        view.slice_axis_inplace(axis, Slice::new(start, None, step));
    }
    let mut order: Vec<_> = (0..view.ndim()).collect();
    if rng.bool() {
        rng.shuffle(&mut order);
    }
    view.permuted_axes(order)
}

fn round_trip(domain: &Domain, seed: u64) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let dimensions = rng.usize(0..=5);
    let longest = [1, 900, 70, 16, 9, 6][dimensions];
    let shape: Vec<_> = (0..dimensions).map(|_| rng.usize(1..=longest)).collect();
    let mut array = ArrayD::from_shape_simple_fn(shape.clone(), || rng.u16(1..));
    let view = contort(&mut array, seed);
    let what = format!("seed {seed}: shape {:?}, strides {:?}", view.shape(), view.strides());

    let offset = rng.usize(..9);
    let items: Vec<u16> = view.iter().copied().collect();
    let expected = [&vec![0; offset][..], cast_slice(&items), &[0; 3]].concat();
    let mut handle = domain.create(expected.len())?;
    if rng.bool() {
        handle.write_array(offset, &view)?;
    } else {
        domain.queue()?.write_array(&mut handle, offset, &view)?;
    }
    let past_end = handle.write_array(offset + 4, &view);
    assert!(matches!(past_end, Err(Error::OutOfBounds { .. })), "{what}");
    assert_eq!(witness(&handle)?, expected, "{what}");

    let mut found = ArrayD::from_elem(shape, 0);
    let mut wanted = found.clone();
    contort(&mut wanted, seed).assign(&view);
    handle.read_array(offset, &mut contort(&mut found, seed))?;
    assert_eq!(found, wanted, "{what}");
    Ok(())
}

fn any_strides(domain: &Domain) -> Outcome {
    let staged = |helper_kernels| {
        let sandbox = Sandbox::new(domain).tune(|tuning| {
            (tuning.shares_ram, tuning.helper_kernels) = (false, helper_kernels);
            (tuning.stage_from, tuning.parallel_from, tuning.detach_up_to) = (0, 300, 500);
            (tuning.piece, tuning.ring, tuning.smallest_chunk) = (128, 1024, 64);
        });
        sandbox.open()
    };
    for (first, domain) in [(0, domain.clone()), (100, staged(true)), (200, staged(false))] {
        (first..first + 30).try_for_each(|seed| round_trip(&domain, seed))?;
    }
    Ok(())
}

fn broadcast_and_typed(domain: &Domain) -> Outcome {
    let row = ndarray::array![1.5f32, 2.5, 3.5];
    let mut buffer = Buffer::new(domain, 7)?;
    buffer.write_array(1, &row.broadcast((2, 3)).ok_or("it does not broadcast")?)?;
    assert_eq!(buffer.to_vec()?, [0.0, 1.5, 2.5, 3.5, 1.5, 2.5, 3.5]);

    let mut columns = ndarray::Array2::zeros((3, 2));
    buffer.read_array(1, &mut columns.view_mut().reversed_axes())?;
    assert_eq!(columns, ndarray::array![[1.5, 1.5], [2.5, 2.5], [3.5, 3.5]]);
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let mut trials = in_each_domain("arrays::any_strides", any_strides);
    trials.extend(in_each_domain("arrays::broadcast_and_typed", broadcast_and_typed));
    trials
}
