//! Users' kernels.
