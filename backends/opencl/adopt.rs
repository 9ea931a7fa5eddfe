//! Other libraries' objects.
