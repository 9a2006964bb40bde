//! Fault injection: GPUs and drivers that fail, hang or return invalid values.

mod drivers;
mod gpus;
mod hangs;
mod return_values;
