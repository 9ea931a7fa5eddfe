//! Events and downloads: awaited, left alone, and timed.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Wake, Waker},
    time::Instant,
};

use memdom::Domain;

use crate::cases::*;

pub fn cases() -> Vec<Trial> {
    cases!(all() =>
        futures_run_on_a_minimal_executor,
        futures_leave_a_tokio_thread_free,
        only_the_latest_waker_is_woken_once,
        a_download_progresses_unpolled,
        timed_events_give_ordered_times,
    )
}

fn futures_run_on_a_minimal_executor(domain: &Domain) -> Outcome {
    let queue = domain.queue()?;
    pollster::block_on(async {
        for len in [1, 100 * KIB, 3 * MIB] {
            let mut handle = domain.create(len)?;
            let event = queue.write_owned(&mut handle, 0, noise(len, 1))?;
            (&event).await?;
            event.await?;
            assert_same(&queue.read(&handle, ..)?.await?, &noise(len, 1));
        }
        Ok(())
    })
}

fn futures_leave_a_tokio_thread_free(domain: &Domain) -> Outcome {
    let single = tokio::runtime::Builder::new_current_thread().build()?;
    let several = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build()?;
    for runtime in [single, several] {
        let (mut handle, (queue, stall)) = (domain.create(100)?, stalled(domain)?);
        let (event, download) = (queue.fill(&mut handle, .., &[4])?, queue.read(&handle, ..)?);
        let (filled, read) = (runtime.spawn(event.into_future()), runtime.spawn(download));
        // On one thread, this task runs only if the two before it have given way.
        runtime.spawn(async move { drop(stall) });
        runtime.block_on(filled)??;
        assert_same(&runtime.block_on(read)??, &[4; 100]);
    }
    Ok(())
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

fn only_the_latest_waker_is_woken_once(domain: &Domain) -> Outcome {
    let (mut handle, (queue, stall)) = (domain.create(100)?, stalled(domain)?);
    let mut future = pin!(queue.fill(&mut handle, .., &[4])?.into_future());
    let mut poll = |wakes: &Arc<Wakes>| {
        future.as_mut().poll(&mut Context::from_waker(&Waker::from(wakes.clone())))
    };
    let tasks: [Arc<Wakes>; 2] = Default::default();
    let counts = || tasks.each_ref().map(|wakes| wakes.0.load(Ordering::SeqCst));
    assert!(poll(&tasks[0]).is_pending() && poll(&tasks[1]).is_pending());
    assert_eq!(counts(), [0, 0], "the future spins");
    drop(stall);
    assert!(eventually(|| counts()[1] > 0));
    assert!(poll(&tasks[1]).is_ready());
    assert_eq!(counts(), [0, 1]);
    Ok(())
}

fn a_download_progresses_unpolled(domain: &Domain) -> Outcome {
    for len in [100, scaled(domain, 3 * MIB)] {
        let (mut handle, queue) = (domain.create_from(&noise(len, 2))?, domain.queue()?);
        let download = queue.read(&handle, ..)?;
        // This has to wait for the read, which nobody else is looking at.
        handle.fill(.., &[0])?;
        assert!(download.event().try_wait()?);
        drop((handle, queue));
        assert_same(
            &std::thread::spawn(|| download.wait()).join().expect("no panic")?,
            &noise(len, 2),
        );
    }
    Ok(())
}

fn timed_events_give_ordered_times(domain: &Domain) -> Outcome {
    let (source, mut handle) = (domain.pinned().create(MIB)?, domain.create(MIB)?);
    let (before, queue) = (Instant::now(), domain.timed_queue()?);
    let inline = queue.copy(&mut handle, 0, &source, ..)?;
    let stall = memdom::testing::Stall::new(&queue)?;
    let deferred = queue.fill(&mut handle, .., &[1])?;
    assert_eq!(deferred.times(), None);
    let released = Instant::now();
    drop(stall);
    queue.finish()?;
    for (event, earliest) in [(inline, before), (deferred, released)] {
        let times = event.times().ok_or("a timed event has no times")?;
        assert!([before, times.queued, times.start, times.end, Instant::now()].is_sorted());
        assert!(times.queued <= released && earliest <= times.start, "{times:?}");
    }
    let untimed = domain.queue()?.fill(&mut handle, .., &[2])?;
    untimed.wait()?;
    assert_eq!(untimed.times(), None);
    Ok(())
}
