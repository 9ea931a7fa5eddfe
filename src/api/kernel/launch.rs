//! Checking a launch, and queueing it.

use super::{Arg, Grid, Kernel};
use crate::{Event, Queue, Result, ops::launch::Launch};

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
    #[inline]
    pub unsafe fn launch<'a>(
        &self,
        kernel: &Kernel,
        grid: impl Into<Grid>,
        arguments: impl IntoIterator<Item = Arg<'a>>,
    ) -> Result<Event> {
        let shape = kernel.check_grid(grid.into())?;
        // SAFETY: the caller's conditions.
        let launch = unsafe { Launch::new(&kernel.executable, shape, None) };
        self.queue_launch(kernel, arguments, launch)
    }

    /// Checks the arguments, binds them to `launch`, and queues it.
    #[inline]
    pub(super) fn queue_launch<'a>(
        &self,
        kernel: &Kernel,
        arguments: impl IntoIterator<Item = Arg<'a>>,
        mut launch: Launch,
    ) -> Result<Event> {
        kernel
            .bind(&mut launch, arguments)
            .map_err(|error| kernel.domain().with_site("launch", error))?;
        if launch.shape.count() == 0 {
            return Ok(Event::at(self.timeline.latest()));
        }
        // `submit` skips work on zero bytes, and a kernel without memory must still run.
        self.enqueue(launch)
    }
}
