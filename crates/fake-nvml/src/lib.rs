//! A fake `libnvidia-ml.so.1` for tests, which implements NVML's C ABI over the simulated GPU.
//!
//! This crate must not depend on the service or the enforcer. Read [`hardware`] first for the state
//! that tests control, then `call.rs`.
//!
//! Callers must follow NVML's contract: each pointer is valid for the length passed with it.
#![deny(unreachable_pub, unnameable_types)]
#![allow(unsafe_code, non_snake_case)]

mod call;
mod events;
mod fields;
mod getters;
pub mod hardware;
mod occupancy;
mod session;
mod setters;
