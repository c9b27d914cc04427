//! Places buffers in one arena, reusing the space of those that are no longer read.
