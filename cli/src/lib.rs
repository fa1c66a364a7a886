//! The workloads of `iwarp perf`, which the project's benchmarks run too. Not a stable API.

pub mod workload;
