//! The castiron command.
