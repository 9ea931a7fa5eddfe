//! Vulkan's error codes.
#![forbid(unsafe_code)]

use ash::{prelude::VkResult, vk};

use crate::{DriverCode, Error, Result};

/// Names the call in the error of one of ash's results.
pub(crate) trait Named<T> {
    fn named(self, call: &'static str) -> Result<T>;

    /// For a wait or a poll. After one fails, nobody knows what became of the work.
    fn or_lost(self, call: &'static str) -> Result<T>;
}

impl<T> Named<T> for VkResult<T> {
    fn named(self, call: &'static str) -> Result<T> {
        self.map_err(|code| match code {
            vk::Result::ERROR_DEVICE_LOST => Error::lost(describe(call, code)),
            vk::Result::ERROR_OUT_OF_HOST_MEMORY
            | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
            | vk::Result::ERROR_MEMORY_MAP_FAILED
            | vk::Result::ERROR_TOO_MANY_OBJECTS => Error::out_of_memory(describe(call, code)),
            _ => Error::driver(describe(call, code)),
        })
    }

    fn or_lost(self, call: &'static str) -> Result<T> {
        self.map_err(|code| Error::lost(describe(call, code)))
    }
}

#[cold]
fn describe(call: &'static str, code: vk::Result) -> DriverCode {
    macro_rules! names {
        ($($name:ident)*) => {
            match code {
                $(vk::Result::$name => concat!("VK_", stringify!($name)),)*
                _ => "an unknown code",
            }
        };
    }
    let name = names!(
        NOT_READY TIMEOUT ERROR_OUT_OF_HOST_MEMORY ERROR_OUT_OF_DEVICE_MEMORY
        ERROR_INITIALIZATION_FAILED ERROR_DEVICE_LOST ERROR_MEMORY_MAP_FAILED
        ERROR_LAYER_NOT_PRESENT ERROR_EXTENSION_NOT_PRESENT ERROR_FEATURE_NOT_PRESENT
        ERROR_INCOMPATIBLE_DRIVER ERROR_TOO_MANY_OBJECTS ERROR_INVALID_EXTERNAL_HANDLE ERROR_UNKNOWN
    );
    DriverCode { call, name, code: code.as_raw() }
}
