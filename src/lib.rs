//! The implementation of `gpuwarden`, a Prometheus exporter for GPUs that can also enforce their
//! clock and power settings. Items are public only for the project's tests and benchmarks, and are
//! not a stable API.
//!
//! Read `docs/architecture.md` first, and then `collector`.
//!
//! # Modules
//!
//! | module | purpose |
//! |---|---|
//! | `collector` | Polls the GPUs, runs each GPU's enforcer and publishes the results. |
//! | `snapshot` | The published state of the node, which all outputs read. |
//! | `accounting` | Attributes GPU usage to pods, Slurm jobs and processes. |
//! | `health` | Detects faults, and computes each GPU's health status. |
//! | `timeline` | Recent events and time series, for the status page. |
//! | `metrics` | Selects the metrics, and encodes a snapshot for Prometheus and for OTLP. |
//! | `http` | The read-only HTTP server: metrics, JSON API and status page. |
//! | `service` | The long-running process: startup, control loop, reload and shutdown. |
//! | `cli` | Argument parsing and the subcommands. |
//! | `config` | Loads and validates the configuration. |
//! | `state` | The files, locks and sockets in `state_dir`. |
//! | `kubernetes` | Pod allocations from the kubelet, pod labels, and the Node condition. |
//! | `slurm` | Job allocations from Slurm's prolog and epilog. |
//! | `log` | Non-blocking logging to standard error. |
//! | `rate_limit` | A rate limiter with a burst allowance. |
//! | `time` | Reads the Unix time and the time since boot. |
//! | `tls_client` | The TLS configuration of the HTTP clients. |
//! | `fuzz_targets` | The entry points of the fuzzer, with the feature `fuzzing`. |
//! | `released_formats` | Tests that the state files of released versions still load. |
//!
//! # Crates in `crates/`
//!
//! | crate | purpose |
//! |---|---|
//! | `device` | Vendor-neutral GPU types and the backend traits. |
//! | `backends` | The NVIDIA, AMD and simulated implementations of those traits. |
//! | `enforcer` | Compares a GPU's settings with the policy, and journals and applies writes. |
//! | `code-targets` | Finds the GPU code in binaries, and determines which GPUs can load it. |
//! | `diagnostics` | The kernels of `diagnose`, and the evaluation of their results. |
//! | `fake-nvml`, `fake-cuda` | Fake NVML and CUDA shared libraries for the tests. |
#![deny(unreachable_pub, unnameable_types)]

mod accounting;
pub mod cli;
mod collector;
pub mod config;
#[cfg(feature = "fuzzing")]
pub mod fuzz_targets;
pub mod health;
mod http;
mod kubernetes;
mod log;
pub mod metrics;
mod rate_limit;
#[cfg(test)]
mod released_formats;
mod service;
mod slurm;
mod snapshot;
mod state;
mod time;
mod timeline;
mod tls_client;
