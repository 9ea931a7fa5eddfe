//! Checking a launch, and queueing it.

use std::sync::Arc;

use super::{Arg, Grid, Kernel, Passes};
use crate::{
    Event, Queue, Result,
    ops::launch::{Launch, Progress},
};

/// A launch for which the user has promised the conditions of [`Queue::launch`]. Only the two
/// `unsafe` methods below make one.
struct Vouched<'k, A> {
    kernel: &'k Kernel,
    grid: Grid,
    arguments: A,
}

impl Queue {
    /// Queues `kernel` over `grid`, with `arguments` in the order of its parameters.
    ///
    /// The launch follows the work on its memory from any queue or thread, and later work follows
    /// it. The memory lives until the kernel ends. Arguments that do not fit are refused at once,
    /// as far as the driver can tell. An empty grid runs nothing.
    ///
    /// ```
    /// use memdom::{Arg, Buffer, Domain, Kernel, Source};
    ///
    /// let source = Source::new()
    ///     .opencl("kernel void add(global uint *x, uint n) { x[get_global_id(0)] += n; }")
    ///     .host("add", |call| {
    ///         let (x, n) = (call.output::<u32>(0)?, call.value::<u32>(1)?);
    ///         call.indices().for_each(|i| x[i].set(x[i].get() + n));
    ///         Ok(())
    ///     });
    /// let domain = Domain::open("opencl,host")?;
    /// let (add, queue) = (Kernel::build(&domain, &source, "add")?, domain.queue()?);
    /// let mut x = Buffer::from_slice(&domain, &[1u32, 2, 3])?;
    /// // SAFETY: each item touches its own element of `x`.
    /// unsafe { queue.launch(&add, x.len(), [Arg::write(&mut x), Arg::value(10u32)]) }?;
    /// assert_eq!(x.to_vec()?, [11, 12, 13]);
    /// # Ok::<(), memdom::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// 1. The kernel touches no memory of a handle but the ranges of its arguments, indirect ones
    ///    included, and no more local memory than it was given.
    /// 2. It writes only those that were given as written.
    /// 3. Its items do not race: where two touch the same bytes and one writes, they use atomics
    ///    or a barrier.
    /// 4. Each argument has the type, layout and alignment that the kernel expects.
    /// 5. It does nothing else that its language leaves undefined.
    ///
    /// A host closure in safe Rust can break only the third.
    pub unsafe fn launch<'a>(
        &self,
        kernel: &Kernel,
        grid: impl Into<Grid>,
        arguments: impl IntoIterator<Item = Arg<'a>>,
    ) -> Result<Event> {
        self.queue_launch(Vouched { kernel, grid: grid.into(), arguments }, None)
    }

    /// As [`Queue::launch`], `passes` times over, as one operation. [`Arg::pass`] gives the kernel
    /// the number of its pass.
    ///
    /// The queue's thread waits for each pass before it starts the next, so that [`Passes::cancel`]
    /// can stop them. If passes are short and are never cancelled, a loop of launches is faster.
    ///
    /// ```
    /// use memdom::{Arg, Buffer, Domain, Kernel, Source};
    ///
    /// let source = Source::new().host("sum", |call| {
    ///     let (sum, pass) = (&call.output::<u32>(0)?[0], call.value::<u32>(1)?);
    ///     sum.set(sum.get() + pass);
    ///     Ok(())
    /// });
    /// let host = Domain::host();
    /// let (kernel, mut sum) = (Kernel::build(&host, &source, "sum")?, Buffer::<u32>::new(&host, 1)?);
    /// let arguments = [Arg::write(&mut sum), Arg::pass()];
    /// // SAFETY: a single item cannot race.
    /// let passes = unsafe { host.queue()?.launch_passes(&kernel, 1, arguments, 5) }?;
    /// assert_eq!((passes.wait()?, sum.to_vec()?), (5, vec![10]));
    /// # Ok::<(), memdom::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// The conditions of [`Queue::launch`] apply to each pass.
    pub unsafe fn launch_passes<'a>(
        &self,
        kernel: &Kernel,
        grid: impl Into<Grid>,
        arguments: impl IntoIterator<Item = Arg<'a>>,
        passes: u32,
    ) -> Result<Passes> {
        let progress = Arc::new(Progress::new(passes));
        let event = self.queue_launch(
            Vouched { kernel, grid: grid.into(), arguments },
            Some(progress.clone()),
        )?;
        Ok(Passes { event, progress })
    }

    fn queue_launch<'a>(
        &self,
        Vouched { kernel, grid, arguments }: Vouched<'_, impl IntoIterator<Item = Arg<'a>>>,
        passes: Option<Arc<Progress>>,
    ) -> Result<Event> {
        let checked = kernel.check(grid, arguments);
        let checked = checked.map_err(|error| kernel.domain().with_site("launch", error))?;
        if checked.0.count() == 0 {
            return Ok(Event::at(self.timeline.latest()));
        }
        // SAFETY: the launch is vouched for, and has passed the checks.
        let launch = unsafe { Launch::new(kernel.executable.clone(), checked, passes) };
        // `submit` skips work on zero bytes, and a kernel without memory must still run.
        self.enqueue(launch)
    }
}
