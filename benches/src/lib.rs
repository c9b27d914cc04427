//! Throughput benchmarks for castiron's backends.
