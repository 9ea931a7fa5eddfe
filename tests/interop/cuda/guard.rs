//! Handles on the caller's stream.

use cudarc::{
    cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t::CUBLAS_OP_N},
    driver::{DevicePtr, DeviceSlice},
};
use memdom::{Buffer, Domain, testing::Stall};

use super::{Body, COUNT, Card};
use crate::support::Outcome;

pub const CASES: [(&str, Body); 8] = [
    ("orders_both_ways", orders_both_ways),
    ("follows_the_host", follows_the_host),
    ("no_stale_bytes", no_stale_bytes),
    ("dropped_in_flight", dropped_in_flight),
    ("forgotten_guard", forgotten_guard),
    ("one_of_two_forgotten", one_of_two_forgotten),
    ("another_stream", another_stream),
    ("many_guards", many_guards),
];

fn filled(card: &Card, value: u32) -> memdom::Result<Buffer<u32>> {
    Buffer::from_slice(&card.domain, &[value; COUNT])
}

fn orders_both_ways(card: &Card) -> Outcome {
    let Card { context, stream, .. } = card;
    for second in [context.new_stream()?, context.default_stream(), context.per_thread_stream()] {
        let (mut a, mut b, mut c) = (filled(card, 0)?, filled(card, 0)?, filled(card, 0)?);
        let queue = card.domain.queue()?;
        a.fill_on(&queue, .., &[5])?;
        card.slow_add(stream, &mut b.on_stream_mut(stream)?, &a.on_stream(stream)?)?;
        card.slow_add(&second, &mut c.on_stream_mut(&second)?, &b.on_stream(&second)?)?;
        a.fill_on(&queue, .., &[100])?;
        b.fill(.., &[100])?;
        assert_eq!(c.read_on(&queue, ..)?.wait()?, [7; COUNT]);
    }
    Ok(())
}

fn follows_the_host(card: &Card) -> Outcome {
    let (mut buffer, queue) = (filled(card, 0)?, Domain::host().queue()?);
    let stall = Stall::new(&queue)?;
    buffer.write_on(&queue, 0, &[3; COUNT])?;
    std::thread::spawn(move || {
        std::thread::sleep(std::time::Duration::from_millis(20));
        drop(stall);
    });
    let mut seen = card.stream.alloc_zeros::<u32>(COUNT)?;
    card.stream.memcpy_dtod(&buffer.on_stream(&card.stream)?, &mut seen)?;
    assert_eq!(card.stream.clone_dtoh(&seen)?, [3; COUNT]);
    Ok(())
}

fn no_stale_bytes(card: &Card) -> Outcome {
    drop(card.domain.create_from(&[0xFF; 1 << 16])?);
    let mut handle = card.domain.create(1 << 16)?;
    handle.write(0, &[1; 100])?;
    let mut seen = card.stream.alloc_zeros::<u8>(1 << 16)?;
    card.stream.memcpy_dtod(&handle.on_stream(&card.stream)?, &mut seen)?;
    assert!(card.stream.clone_dtoh(&seen)? == [&[1; 100][..], &[0; (1 << 16) - 100]].concat());

    let (tail, stream) = (handle.split_off(1000)?, &card.stream);
    let (head, tail) = (handle.on_stream(stream)?, tail.on_stream(stream)?);
    assert_eq!((head.len(), tail.device_ptr(stream).0), (1000, head.device_ptr(stream).0 + 1000));
    assert!(card.domain.create(0)?.on_stream_mut(stream)?.is_empty());
    Ok(())
}

fn dropped_in_flight(card: &Card) -> Outcome {
    let (input, mut out, stream) = (filled(card, 1)?, filled(card, 0)?, &card.stream);
    card.slow_add(stream, &mut out.on_stream_mut(stream)?, &input.on_stream(stream)?)?;
    drop(input);
    let other = filled(card, 50)?;
    assert_eq!((out.to_vec()?, other.to_vec()?), (vec![2; COUNT], vec![50; COUNT]));
    Ok(())
}

fn forgotten_guard(card: &Card) -> Outcome {
    let stream = &card.stream;
    for ending in ["read", "write", "drop"] {
        let (mut input, mut out) = (filled(card, 1)?, filled(card, 0)?);
        let mut guards = (out.on_stream_mut(stream)?, input.on_stream(stream)?);
        card.slow_add(stream, &mut guards.0, &guards.1)?;
        std::mem::forget(guards);
        match ending {
            "write" => input.fill(.., &[50])?,
            "drop" => {
                drop(input);
                filled(card, 50)?;
            }
            _ => {}
        }
        assert_eq!(out.map(..)?[..], [2; COUNT], "{ending}");
    }
    Ok(())
}

fn one_of_two_forgotten(card: &Card) -> Outcome {
    let (mut input, mut out, stream) = (filled(card, 1)?, filled(card, 0)?, &card.stream);
    let (dropped, forgotten) = (input.on_stream(stream)?, input.on_stream(stream)?);
    drop(dropped);
    card.slow_add(stream, &mut out.on_stream_mut(stream)?, &forgotten)?;
    std::mem::forget(forgotten);
    input.fill(.., &[50])?;
    assert_eq!(out.to_vec()?, [2; COUNT]);
    Ok(())
}

fn another_stream(card: &Card) -> Outcome {
    let (input, mut out, stream) = (filled(card, 1)?, filled(card, 0)?, &card.stream);
    let other = card.context.new_stream()?;
    let mut seen = other.alloc_zeros::<u32>(COUNT)?;
    let mut guard = out.on_stream_mut(stream)?;
    card.slow_add(stream, &mut guard, &input.on_stream(stream)?)?;
    other.memcpy_dtod(&guard, &mut seen)?;
    other.memset_zeros(&mut guard)?;
    drop(guard);
    assert_eq!((other.clone_dtoh(&seen)?, out.to_vec()?), (vec![2; COUNT], vec![0; COUNT]));
    Ok(())
}

/// More than a timeline puts on its stream at once.
fn many_guards(card: &Card) -> Outcome {
    let (mut a, mut b, stream) = (filled(card, 1)?, filled(card, 0)?, &card.stream);
    card.slow_add(stream, &mut b.on_stream_mut(stream)?, &a.on_stream(stream)?)?;
    for _ in 0..500 {
        stream.memcpy_dtod(&b.on_stream(stream)?, &mut a.on_stream_mut(stream)?)?;
    }
    assert_eq!(a.to_vec()?, [2; COUNT]);
    Ok(())
}

pub fn cublas(card: &Card) -> Outcome {
    let a = Buffer::from_slice(&card.domain, &[1.0f32, 3.0, 2.0, 4.0])?;
    let (mut product, stream) = (Buffer::<f32>::new(&card.domain, 4)?, &card.stream);
    let (transa, transb, alpha, beta) = (CUBLAS_OP_N, CUBLAS_OP_N, 1.0, 1.0);
    let config =
        GemmConfig { transa, transb, m: 2, n: 2, k: 2, alpha, lda: 2, ldb: 2, beta, ldc: 2 };
    let (blas, factor) = (CudaBlas::new(stream.clone())?, a.on_stream(stream)?);
    // SAFETY: each matrix is 2 by 2.
    unsafe { blas.gemm(config, &factor, &factor, &mut product.on_stream_mut(stream)?) }?;
    assert_eq!(product.to_vec()?, [7.0, 15.0, 10.0, 22.0]);
    Ok(())
}
