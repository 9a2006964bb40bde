//! Table-driven tests of the enforcer's decisions. The root package's `enforcer_model` test checks
//! the invariants under random faults.

mod commands;
mod fixture;
mod journal;
mod lock_detection;
mod pacing;
mod passes;
mod policy_values;
mod targets;
