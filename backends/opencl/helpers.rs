//! The library's own kernels.

use std::sync::Arc;

use cl3::ext::CL_DEVICE_NAME;
use smallvec::SmallVec;

use super::{
    Context, OpenCl,
    command::Enqueue,
    kernel::{Function, Program},
};
use crate::{
    Error, Result,
    base::Place,
    driver::{
        Helper,
        kernel::{Binding, Call, Shape, Takes, Usage},
    },
};

pub(super) struct Helpers {
    functions: Vec<Function>,
    /// The items in a group, which divide [`Helper::GROUP`]. The kernels use only global numbers.
    group: usize,
}

impl Helpers {
    pub(super) fn build(context: &Arc<Context>) -> Result<Self> {
        // Mesa's llvmpipe silently ends an item's loops after 65,535 rounds, which cuts a copy short.
        if context.ask(CL_DEVICE_NAME).text()?.contains("llvmpipe") {
            return Err(Error::unsupported("the device cannot run long loops"));
        }
        // `-w` keeps warnings off the stderr.
        let program = Program::from_text(context, include_str!("../kernels/helpers.c"), "-w")?;
        let (program, mut functions, mut group) = (Arc::new(program), Vec::new(), Helper::GROUP);
        for name in Helper::NAMES {
            let (function, limits) = Function::new(program.clone(), name)?;
            group = group.min(limits.largest_group).min(limits.longest_sides[0]);
            functions.push(function);
        }
        Ok(Self { functions, group: 1 << group.max(1).ilog2() })
    }
}

impl OpenCl {
    /// The conditions of `Driver::submit` apply.
    pub(super) unsafe fn launch_helper(
        &self,
        to: Enqueue,
        kernel: Helper,
        memory: &[Place],
        values: &[u64],
        groups: usize,
    ) -> Result<()> {
        let Some(Some(Helpers { functions, group })) = self.helpers.get() else {
            return Err(Error::unsupported("the helper kernels cannot run"));
        };
        // At offset 0, a length says only that the pointer is not null.
        let base = |&place: &Place| {
            let place = Place { offset: 0, ..place };
            Binding::Memory { place, len: 1, written: true, usage: Usage::Pointer }
        };
        let values = Binding::Value(bytemuck::cast_slice(values).into(), Takes::Bytes);
        let bindings: SmallVec<[_; 4]> = memory.iter().map(base).chain([values]).collect();
        let (items, group) = ([groups * Helper::GROUP, 1, 1], Some([*group, 1, 1]));
        let (function, shape) =
            (&functions[kernel as usize], Shape { dimensions: 1, items, group });
        // SAFETY: these are the kernel's arguments, and they need no temporary object.
        unsafe { function.launch(self, to, &Call::new(function, &bindings, shape)) }
    }
}
