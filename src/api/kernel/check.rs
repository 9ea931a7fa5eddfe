//! Whether arguments fit a kernel. Nothing is queued until all of them do.
#![forbid(unsafe_code)]

use super::{Arg, Grid, Kernel};
use crate::{
    Domain, Error, Result,
    driver::kernel::{Addressing, Binding, Parameter, Shape, Takes, Usage, in_argument},
    ops::launch::{Arguments, Body},
};

fn fits(parameter: &Parameter, binding: &Binding) -> bool {
    use Takes::*;
    if let Some((bytes, kind)) = binding.value() {
        let is_same_kind = match parameter.takes {
            // PTX may give a float as untyped bits, too.
            Bytes | PointerOrInteger => true,
            Integer | Float => kind == Bytes || kind == parameter.takes,
            _ => false,
        };
        return is_same_kind && !bytes.is_empty() && [0, bytes.len()].contains(&parameter.size);
    }
    match (binding, parameter.takes) {
        (Binding::Memory { usage: Usage::Image(image), written, .. }, takes) => {
            let (any, write_only) =
                if image.is_3d { (Image3d, WrittenImage3d) } else { (Image2d, WrittenImage2d) };
            takes == any || (takes == write_only && *written)
        }
        (Binding::Memory { .. }, Pointer | PointerOrInteger)
        | (Binding::Local(_), Local)
        | (Binding::Sampler(_), Sampler) => true,
        _ => false,
    }
}

impl Kernel {
    /// Checks that the device is usable, and that the kernel can run over `grid` with each argument.
    pub(super) fn check<'a>(
        &self,
        grid: Grid,
        arguments: impl IntoIterator<Item = Arg<'a>>,
    ) -> Result<(Shape, Arguments)> {
        self.domain().device().connection.check()?;
        let shape = grid.check(self.required_group(), &self.executable.limits)?;
        let (mut slot, mut spare_local_memory) = (0, self.executable.limits.spare_local_memory);
        let mut checked = Arguments::default();
        let bound = arguments.into_iter().try_for_each(|argument| {
            let (binding, allocation) = argument.checked.map_err(|error| *error)?;
            if let Some(allocation) = &allocation {
                self.check_reach(&allocation.domain, &binding)?;
            }
            self.check_alone(&binding, &mut spare_local_memory)?;
            self.check_parameter(&binding, &mut slot)
                .map(|()| checked.extend([(binding, allocation)]))
        });
        let complete = bound.and_then(|()| match self.executable.signature.parameters.get(slot) {
            Some(parameter) => Err(self.mismatch(parameter, &"nothing")),
            None => Ok(()),
        });
        complete.map_err(|error| in_argument(checked.0.len(), error))?;
        Ok((shape, checked))
    }

    /// Whether the kernel's device can use memory of `domain` in this way.
    fn check_reach(&self, domain: &Domain, binding: &Binding) -> Result<()> {
        let (device, info) = (self.domain().device(), domain.info());
        let reached = match self.executable.body {
            Body::Host(_) => info.is_host_visible(),
            Body::Device(_) => domain.device().is(device),
        };
        if !reached {
            return Err(Error::invalid(format!(
                "the memory is in {domain}, which belongs to another device or context than this \
                 kernel's; copy it with to_domain"
            )));
        }
        // Memory that needs a stand-in has another address in each launch.
        let has_stable_pointers = info.has_addresses && info.kernel_reach;
        match binding {
            _ if binding.is_indirect() && !device.info().is_host() && !has_stable_pointers => {
                Err(Error::invalid(format!("{domain} has no stable pointers; use SVM or USM")))
            }
            Binding::Memory { usage: Usage::Pointer, place, len: 1.., .. }
                if !place.address().is_multiple_of(info.kernel_alignment) =>
            {
                Err(Error::invalid(format!(
                    "the range starts at byte {} of its buffer, and this device needs a multiple \
                     of {}; pass the offset as a value, or use SVM or USM",
                    place.offset, info.kernel_alignment
                )))
            }
            _ => Ok(()),
        }
    }

    /// Checks a binding against the parameter at `slot`, and moves on if it fills that.
    fn check_parameter(&self, binding: &Binding, slot: &mut usize) -> Result<()> {
        let Body::Device(function) = &self.executable.body else { return Ok(()) };
        match (binding, self.executable.signature.parameters.get(*slot)) {
            _ if binding.is_indirect() => Ok(()),
            (Binding::Local(_), _) if !self.executable.limits.local_takes_slot => Ok(()),
            (_, Some(parameter)) if fits(parameter, binding) => {
                function.check(*slot, parameter, binding).map(|()| *slot += 1)
            }
            (_, Some(parameter)) => Err(self.mismatch(parameter, binding)),
            (_, None) => Err(Error::invalid(format!("{} has {slot} parameters", self.name()))),
        }
    }

    #[cold]
    fn mismatch(&self, parameter: &Parameter, given: &dyn std::fmt::Display) -> Error {
        let (name, declaration) = (self.name(), &parameter.declaration);
        Error::invalid(format!("{name} takes `{declaration}` there, and was given {given}"))
    }

    /// The checks that do not depend on the kernel's parameters.
    fn check_alone(&self, binding: &Binding, spare_local_memory: &mut usize) -> Result<()> {
        let refuse = |reason: String| Err(Error::invalid(reason));
        match *binding {
            Binding::Memory { usage: Usage::Image(_), .. } | Binding::Sampler(_)
                if self.executable.limits.image_memory.is_none() =>
            {
                Err(Error::unsupported("only OpenCL has images and samplers"))
            }
            Binding::Memory { usage: Usage::Image(image), len, .. }
                if len == 0 || image.size() != Some(len) =>
            {
                let (extent, pixel) = (image.extent, image.pixel_size());
                refuse(format!("{len} bytes are no image of {extent:?} pixels of {pixel} bytes"))
            }
            Binding::Sampler(sampler)
                if !sampler.normalized
                    && matches!(sampler.addressing, Addressing::Repeat | Addressing::Mirror) =>
            {
                refuse(format!("{:?} needs normalized coordinates", sampler.addressing))
            }
            Binding::Local(bytes) if bytes > *spare_local_memory => refuse(format!(
                "{bytes} bytes of local memory are more than the {spare_local_memory} that are left"
            )),
            Binding::Local(bytes) => {
                *spare_local_memory -= bytes;
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
