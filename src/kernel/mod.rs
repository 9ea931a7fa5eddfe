//! Users' kernels.
#![allow(dead_code, reason = "the backends do not use the vocabulary yet")]

pub(crate) mod backend;
mod cache;
mod image;

pub(crate) use cache::BuildCache;
pub use image::{Addressing, ChannelType, Channels, Image, Sampler};
