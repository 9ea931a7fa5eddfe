//! Setting a kernel's arguments, and enqueueing it.

use std::{
    ffi::{CStr, CString, c_void},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    ptr,
    sync::Arc,
};

use bytemuck::{bytes_of, cast_slice};
use cl3::ext::*;
use smallvec::SmallVec;

use super::{Answer, Enqueue, Owned, Program, image};
use crate::{
    Error, Kind, Result,
    backends::opencl::{
        OpenCl, arm, buffer,
        library::{cl, enqueue},
    },
    base::{Mutex, Place},
    driver::{
        MapMode,
        kernel::{self, Binding, Call, Limits, Parameter, Shape, Usage},
    },
};

const MAX_KERNEL_OBJECTS: usize = 16;

/// The slots that hold SVM or USM pointers.
type Pattern = SmallVec<[cl_uint; 8]>;

pub(crate) struct Function {
    /// A kernel object holds its arguments, so the lock is held from setting them until the launch.
    /// There is an object for each pattern, because NVIDIA's driver refuses a slot that has held
    /// both a buffer and a pointer. The first object takes only buffers.
    kernels: Mutex<Vec<(Pattern, Owned)>>,
    name: CString,
    program: Arc<Program>,
}

/// Keeps an object until the launch has ended, and returns its raw handle.
pub(super) fn keep(call: &Call<'_>, object: Owned) -> *mut c_void {
    let raw = object.raw();
    call.temporaries.borrow_mut().push(Box::new(object));
    raw
}

/// The kernel must be live. If the slot takes an object, the bytes must be null or a live one.
unsafe fn set(kernel: cl_kernel, slot: cl_uint, bytes: &[u8]) -> Result<()> {
    // SAFETY: the caller's conditions.
    unsafe { cl!(clSetKernelArg(kernel, slot, bytes.len(), bytes.as_ptr().cast())) }
}

fn slots(bindings: &[Binding]) -> impl Iterator<Item = (cl_uint, &Binding)> {
    (0..).zip(bindings.iter().filter(|binding| !binding.is_indirect()))
}

fn indirect(bindings: &[Binding]) -> impl Iterator<Item = Place> {
    bindings.iter().filter(|binding| binding.is_indirect()).filter_map(Binding::place)
}

/// A kernel must not use a buffer together with a sub-buffer of it. So if one range of a buffer
/// needs a sub-buffer, each of its ranges gets one.
fn needs_sub_buffer(at: Place, bindings: &[Binding]) -> bool {
    let mut places = bindings.iter().filter_map(Binding::place);
    at.kind == Kind::OpenCl
        && !arm::is_import(at)
        && places.any(|other| other.id() == at.id() && other.offset > 0)
}

impl Function {
    pub(crate) fn new(program: Arc<Program>, name: &CStr) -> Result<(Self, Limits)> {
        let (context, kernel) = (&program.context, program.create_kernel(name)?);
        let size = |answer: Answer| answer.number::<u64>().map(|n| n.try_into().unwrap_or(!0));
        let of_kernel = |name| context.ask_kernel(&kernel, name);
        // No argument is set yet, so this is the kernel's own.
        let local_memory: usize = size(of_kernel(CL_KERNEL_LOCAL_MEM_SIZE))?;
        let limits = Limits {
            largest_group: of_kernel(CL_KERNEL_WORK_GROUP_SIZE).number()?,
            longest_sides: context.ask(CL_DEVICE_MAX_WORK_ITEM_SIZES).number()?,
            max_groups: [usize::MAX; 3],
            preferred_multiple: of_kernel(CL_KERNEL_PREFERRED_WORK_GROUP_SIZE_MULTIPLE).number()?,
            local_memory,
            private_memory: size(of_kernel(CL_KERNEL_PRIVATE_MEM_SIZE))?,
            spare_local_memory: size(context.ask(CL_DEVICE_LOCAL_MEM_SIZE))?
                .saturating_sub(local_memory),
            needs_group: false,
            local_takes_slot: true,
            image_memory: Some(Kind::OpenCl),
        };
        let kernels = Mutex::new(vec![(Pattern::new(), kernel)]);
        Ok((Self { kernels, name: name.to_owned(), program }, limits))
    }

    /// Tells the driver which allocations the kernel reaches through stored pointers.
    fn declare_indirect(&self, kernel: &Owned, bindings: &[Binding]) -> Result<()> {
        let declare = |name, value: &[u8]| {
            // SAFETY: the kernel is live and the value has that size. Only a launch follows pointers.
            unsafe {
                cl!(clSetKernelExecInfo(kernel.raw(), name, value.len(), value.as_ptr().cast()))
            }
        };
        let (mut svm, mut usm) = (Vec::new(), Vec::new());
        for place in indirect(bindings) {
            let whole_kind = match place.kind {
                Kind::UsmHost => CL_KERNEL_EXEC_INFO_INDIRECT_HOST_ACCESS_INTEL,
                Kind::UsmDevice => CL_KERNEL_EXEC_INFO_INDIRECT_DEVICE_ACCESS_INTEL,
                Kind::UsmShared => CL_KERNEL_EXEC_INFO_INDIRECT_SHARED_ACCESS_INTEL,
                _ => {
                    svm.push(place.base);
                    continue;
                }
            };
            usm.push(place.base);
            // Intel's CPU driver refuses a launch unless the kind of each indirect pointer is allowed
            // too. A card would make every allocation of that kind resident, or migrate it.
            if self.program.context.ask(CL_DEVICE_TYPE).number::<u64>()? & CL_DEVICE_TYPE_CPU != 0 {
                declare(whole_kind, bytes_of(&CL_TRUE))?;
            }
        }
        [(CL_KERNEL_EXEC_INFO_SVM_PTRS, svm), (CL_KERNEL_EXEC_INFO_USM_PTRS_INTEL, usm)]
            .iter()
            .filter(|(_, pointers)| !pointers.is_empty())
            .try_for_each(|(name, pointers)| declare(*name, cast_slice(pointers)))
    }

    /// A kernel object that can take these arguments.
    fn kernel_for(&self, call: &Call<'_>, shared: &mut Vec<(Pattern, Owned)>) -> Result<cl_kernel> {
        let bindings = call.bindings;
        let is_pointer =
            |binding: &Binding| binding.place().is_some_and(|at| at.kind != Kind::OpenCl);
        let pattern: Pattern =
            slots(bindings).filter(|(_, it)| is_pointer(it)).map(|(slot, _)| slot).collect();
        // A kernel object cannot be made to forget indirect pointers, which may then be freed.
        let reusable = indirect(bindings).next().is_none();
        if reusable && let Some((_, kernel)) = shared.iter().find(|(known, _)| *known == pattern) {
            return Ok(kernel.raw());
        }
        let kernel = self.program.create_kernel(&self.name)?;
        let raw = kernel.raw();
        self.declare_indirect(&kernel, bindings)?;
        if reusable && shared.len() < MAX_KERNEL_OBJECTS {
            shared.push((pattern, kernel));
        } else {
            keep(call, kernel);
        }
        Ok(raw)
    }

    /// The conditions of `Driver::submit` and `Command::Launch` apply.
    pub(crate) unsafe fn launch(
        &self,
        opencl: &OpenCl,
        to: Enqueue,
        call: &Call<'_>,
    ) -> Result<()> {
        let Call { bindings, ref shape, .. } = *call;
        let (context, ext, mut shared) =
            (&self.program.context, &opencl.extensions, self.kernels.lock());
        let kernel = self.kernel_for(call, &mut shared)?;
        let (mut images, mut stand_ins) = (Vec::new(), arm::StandIns::new(opencl, to));
        let mode = |written| if written { MapMode::Modify } else { MapMode::Read };
        for (slot, binding) in slots(bindings) {
            // SAFETY: the kernel is ours, the checks have matched each argument with its slot, and
            // the caller vouches for the stream and the places.
            unsafe {
                let set_object =
                    |object: *mut c_void| set(kernel, slot, bytes_of(&(object as usize)));
                match *binding {
                    Binding::Memory { usage: Usage::Image(ref image), place, len, written } => {
                        let (to, place) =
                            (to.unwatched(), stand_ins.of(place, len, mode(written))?);
                        let (object, copied) =
                            image::create(context, to, image, (place, len), written, call)?;
                        images.extend((copied && written).then_some((object, (image, place))));
                        set_object(object)
                    }
                    Binding::Memory { len: 0, .. } => set_object(ptr::null_mut()),
                    Binding::Memory { place, len, written, .. } => match place.kind {
                        _ if arm::is_import(place) && place.offset > 0 => {
                            set_object(stand_ins.of(place, len, mode(written))?.object as _)
                        }
                        _ if needs_sub_buffer(place, bindings) => {
                            set_object(keep(call, buffer::sub_buffer(place, len)?))
                        }
                        Kind::OpenCl => set_object(place.object as _),
                        Kind::SvmCoarse | Kind::SvmFine => {
                            cl!(clSetKernelArgSVMPointer(kernel, slot, place.pointer()))
                        }
                        _ => cl!(ext.clSetKernelArgMemPointerINTEL(kernel, slot, place.pointer())),
                    },
                    Binding::Value(ref bytes, _) => set(kernel, slot, bytes),
                    Binding::Pass(pass) => set(kernel, slot, bytes_of(&pass)),
                    // The driver refuses a size of 0.
                    Binding::Local(size) => {
                        cl!(clSetKernelArg(kernel, slot, size.max(1), ptr::null()))
                    }
                    Binding::Sampler(sampler) => {
                        set_object(keep(call, image::sampler(context, sampler)?))
                    }
                }
            }?;
        }
        // The kernel's event is the fence only if no write-back follows it.
        let is_last = images.is_empty() && stand_ins.written.is_empty();
        // SAFETY: the arguments are set, and the caller vouches for the kernel and the stream.
        unsafe { self.start(opencl, if is_last { to } else { to.unwatched() }, kernel, shape) }?;
        drop(shared);
        // SAFETY: the temporaries keep each image live, and these arguments are written ones.
        unsafe {
            for (object, pixels) in images {
                image::write_back(to.unwatched(), object, pixels)?;
            }
            stand_ins.write_back()
        }
    }

    /// The queue must be live, and the kernel fit to run with the arguments that it has.
    unsafe fn start(
        &self,
        opencl: &OpenCl,
        to: Enqueue,
        kernel: cl_kernel,
        shape: &Shape,
    ) -> Result<()> {
        let (axes, zero, items) = (shape.dimensions, ptr::null(), shape.items.as_ptr());
        let group = shape.group.as_ref().map_or(ptr::null(), |sides| sides.as_ptr());
        // SAFETY: the caller's conditions, and an event to wait for is one that we own.
        let start =
            |to| unsafe { enqueue!(to, clEnqueueNDRangeKernel(kernel, axes, zero, items, group)) };
        if !opencl.info.quirks.launches_race {
            return start(to);
        }
        // Each launch waits for the one before it. On a CPU, one launch takes every core anyway.
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.name).to_le_bytes()[0];
        let mut latest =
            opencl.latest_launches[usize::from(hash) % opencl.latest_launches.len()].lock();
        // SAFETY: `start` enqueues one command. The event stays here, so a caller who wants a fence
        // sees none, and enqueues a marker.
        *latest = Some(unsafe { to.after(&latest).event_of(start) }?);
        Ok(())
    }
}

impl kernel::Function for Function {
    fn check(&self, slot: usize, parameter: &Parameter, binding: &Binding) -> Result<()> {
        if let Binding::Memory { usage: Usage::Image(image), written, .. } = binding {
            return image::check(&self.program.context, image, *written);
        }
        // Where the parameter's size is unknown, setting the value makes the driver check it.
        let Some((bytes, _)) = binding.value().filter(|_| parameter.size == 0) else {
            return Ok(());
        };
        let slot = cl_uint::try_from(slot).unwrap_or(cl_uint::MAX);
        // SAFETY: the kernel is ours, and the signature says that the slot takes a value.
        unsafe { set(self.kernels.lock()[0].1.raw(), slot, bytes) }.map_err(|error| {
            let (len, declaration, cause) = (bytes.len(), &parameter.declaration, error.reason());
            Error::invalid(format!("{len} bytes do not fit `{declaration}`: {cause}"))
        })
    }
}
