//! The scheduler against a simulated device.
