//! One module for each subcommand.

pub(super) mod check_config;
pub(super) mod detach;
pub(super) mod diagnose;
pub(super) mod health;
pub(super) mod hold;
pub(super) mod manual;
pub(super) mod report;
pub(super) mod restore;
pub(super) mod run;
pub(super) mod selftest;
pub(super) mod slurm;
pub(super) mod status;
pub(super) mod targets;
pub(super) mod tune;
