//! Buffers of other crates' types, and of a user's own.

use std::fmt::Debug;

use bytemuck::{Pod, Zeroable, cast_slice};
use half::f16;
use libtest_mimic::Trial;
use memdom::{Buffer, Domain, Error, Mirror, testing::witness};

use crate::support::{Outcome, in_each_domain};

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Particle {
    position: [f32; 3],
    charge: i16,
    flags: u16,
    id: u32,
}

/// More strictly aligned than any allocation is by default.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(256))]
struct Tile([u16; 128]);

fn behaves_as_a_vec<T>(domain: &Domain, item: fn(u16) -> T) -> Outcome
where
    T: Pod + PartialEq + Debug + Send + Sync,
{
    let mut model: Vec<T> = (0..100).map(item).collect();
    let mut buffer = Buffer::from_slice(domain, &model)?;

    let pattern = [item(500), item(501), item(502)];
    buffer.fill(7..18, &pattern)?;
    model.splice(7..18, pattern.into_iter().cycle().take(11));
    buffer.copy_within(5..60, 9)?;
    model.copy_within(5..60, 9);
    buffer.map_mut(33..41)?.reverse();
    model[33..41].reverse();
    buffer.resize(130)?;
    model.resize(130, T::zeroed());
    assert_eq!(witness(buffer.as_handle())?, cast_slice::<T, u8>(&model));

    let file = tempfile::tempfile()?;
    buffer.store(10..30, &file, 3)?;
    buffer.load(105..125, &file, 3)?;
    model.copy_within(10..30, 105);
    let tail = buffer.split_off(51)?;
    assert_eq!(tail.map(..)?[..], model[51..]);
    assert_eq!(tail.read_on(&domain.queue()?, 1..)?.wait()?, model[52..]);
    buffer.unsplit(tail).map_err(|_| "the pieces did not rejoin")?;

    let mut mirror = Mirror::new(domain, 130)?;
    mirror.copy_to_device(0, &buffer, ..)?;
    assert_eq!(mirror.host(..)?, model);
    buffer.move_to(&Domain::host())?;
    assert_eq!(buffer.to_vec()?, model);

    assert!(matches!(buffer.write(129, &pattern), Err(Error::OutOfBounds { len: 130, .. })));
    assert!(matches!(Buffer::<T>::new(domain, usize::MAX / 2 + 2), Err(Error::TooLarge { .. })));
    Ok(())
}

fn handle_must_suit_the_item(domain: &Domain) -> Outcome {
    let refused = |handle| {
        let refusal = Buffer::<Particle>::from_handle(handle).err().ok_or("it was accepted")?;
        assert!(matches!(refusal.0, Error::InvalidArgument { .. }), "{}", refusal.0);
        Ok::<_, &str>(refusal.1)
    };
    let mut ragged = refused(domain.create(42)?)?;
    let misaligned = refused(ragged.split_off(2)?)?;
    assert_eq!(misaligned.len(), 2 * size_of::<Particle>());
    assert_eq!(Buffer::<Particle>::try_from(domain.create(44)?.split_off(4)?)?.len(), 2);
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    fn particle(n: u16) -> Particle {
        let position = [0.5, 1.0, -2.0].map(|scale| scale * f32::from(n));
        Particle { position, charge: -n.cast_signed(), flags: !n, id: u32::from(n) << 13 }
    }
    let each = [
        in_each_domain("items::f16", |it| {
            behaves_as_a_vec(it, |n| f16::from_f32(f32::from(n) / 4.0))
        }),
        in_each_domain("items::own_struct", |it| behaves_as_a_vec(it, particle)),
        in_each_domain("items::over_aligned", |it| behaves_as_a_vec(it, |n| Tile([n + 1; 128]))),
        in_each_domain("items::handle_must_suit_the_item", handle_must_suit_the_item),
    ];
    each.into_iter().flatten().collect()
}
