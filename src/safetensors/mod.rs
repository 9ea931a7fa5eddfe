//! Loading and saving [safetensors](https://github.com/huggingface/safetensors) checkpoints, in
//! any domain.
//!
//! ```
//! use memdom::Domain;
//! use memdom::safetensors::{self, Checkpoint, DLDataType, Tensor};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.safetensors");
//! let domain = Domain::preferred()?;
//! let weight = Tensor::new(domain.create_from(&[1, 2, 3, 4, 5, 6])?, DLDataType::U8, &[2, 3]);
//! safetensors::save(&path, [("weight", &weight)])?;
//!
//! let tensors = Checkpoint::open(&path)?.load(&domain)?;
//! assert_eq!(tensors["weight"].shape, [2, 3]);
//! assert_eq!(tensors["weight"].handle.to_vec()?, [1, 2, 3, 4, 5, 6]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | to | see |
//! |---|---|
//! | load into memory of your own choice | [`Checkpoint::load_with`] |
//! | load some tensors, slices of them, or another float type | [`Checkpoint::select`] |
//! | show progress, or cancel | [`Checkpoint::load_with_progress`], [`SaveOptions::save_with_progress`] |
//! | save metadata, or shards | [`SaveOptions`] |

mod backlog;
mod checkpoint;
mod convert;
mod errors;
#[cfg_attr(not(target_os = "linux"), path = "no_file_map.rs")]
mod file_map;
mod header;
mod index;
mod load;
mod locate;
mod replace;
mod save;
mod select;
mod shard;
mod types;
mod workspace;

pub use backlog::Progress;
pub use checkpoint::{Checkpoint, TensorInfo};
pub use save::{SaveOptions, save};
pub use select::Part;

pub use crate::dlpack::{Tensor, dlpark::ffi::DLDataType};
