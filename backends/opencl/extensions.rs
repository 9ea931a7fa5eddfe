//! The functions of extensions. The loader exports none of them, so each platform is asked.

use std::{ffi::c_void, mem, ptr};

use cl3::ext::*;

use super::library::invoke;

macro_rules! extensions {
    ($($extension:literal { $($name:ident: $type:ty,)* })*) => {
        /// Each is `None` where the device lacks its extension, or the platform lacks the function.
        #[derive(Clone, Copy, Default)]
        #[allow(non_snake_case, reason = "errors take their names from the fields")]
        pub(super) struct Extensions {
            $($(pub(super) $name: $type,)*)*
        }

        impl Extensions {
            /// The platform must be live, and `listed` must be the extensions of one of its devices.
            pub(super) unsafe fn resolve(platform: cl_platform_id, listed: &str) -> Self {
                let mut all = Self::default();
                $(if listed.split(' ').any(|extension| extension == $extension) {$(
                    let name = concat!(stringify!($name), "\0").as_ptr().cast();
                    // SAFETY: the name ends in a NUL, and the type is that function's in an `Option`.
                    all.$name = unsafe {
                        let (_, found) = invoke!(clGetExtensionFunctionAddressForPlatform(platform, name));
                        mem::transmute::<*mut c_void, $type>(found.unwrap_or(ptr::null_mut()))
                    };
                )*})*
                all
            }
        }
    };
}

extensions! {
    "cl_intel_unified_shared_memory" {
        clHostMemAllocINTEL: clHostMemAllocINTEL_t,
        clDeviceMemAllocINTEL: clDeviceMemAllocINTEL_t,
        clSharedMemAllocINTEL: clSharedMemAllocINTEL_t,
        clMemFreeINTEL: clMemFreeINTEL_t,
        clEnqueueMemcpyINTEL: clEnqueueMemcpyINTEL_t,
        clEnqueueMemFillINTEL: clEnqueueMemFillINTEL_t,
        clSetKernelArgMemPointerINTEL: clSetKernelArgMemPointerINTEL_t,
        clEnqueueMigrateMemINTEL: clEnqueueMigrateMemINTEL_t,
        clEnqueueMemAdviseINTEL: clEnqueueMemAdviseINTEL_t,
    }
    "cl_khr_external_memory_opaque_fd" {
        clEnqueueAcquireExternalMemObjectsKHR: clEnqueueAcquireExternalMemObjectsKHR_t,
        clEnqueueReleaseExternalMemObjectsKHR: clEnqueueReleaseExternalMemObjectsKHR_t,
    }
    "cl_arm_import_memory_host" {
        clImportMemoryARM: clImportMemoryARM_t,
    }
}

impl Extensions {
    /// Whether the platform has all of USM but the two hints, which are optional.
    pub(super) fn has_usm(&self) -> bool {
        self.clHostMemAllocINTEL
            .and(self.clDeviceMemAllocINTEL)
            .and(self.clSharedMemAllocINTEL)
            .is_some()
            && self.clMemFreeINTEL.and(self.clSetKernelArgMemPointerINTEL).is_some()
            && self.clEnqueueMemcpyINTEL.and(self.clEnqueueMemFillINTEL).is_some()
    }

    pub(super) fn has_external_memory(&self) -> bool {
        self.clEnqueueAcquireExternalMemObjectsKHR.is_some()
            && self.clEnqueueReleaseExternalMemObjectsKHR.is_some()
    }
}
