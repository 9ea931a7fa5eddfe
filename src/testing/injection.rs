//! Making driver calls fail.
