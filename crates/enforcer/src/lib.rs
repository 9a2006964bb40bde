//! Detects drift in GPU clock and power settings, enforces a policy, and restores the originals.
//!
//! This crate must not depend on a vendor backend, the file system or the system clock. It accesses
//! them through [`Device`], [`JournalStore`], [`NodeLock`] and [`Timestamp`], so that tests can
//! simulate every failure.
//!
//! Start with [`Enforcer::run_pass`], which observes a GPU, plans writes with `reconcile_settings`
//! and executes them with `apply_step`. [`EnforcementCoordinator`] computes the [`EnforcerCommand`]
//! for all enforcers. `docs/architecture.md` lists the numbered invariants.
#![deny(unreachable_pub, unnameable_types)]

mod apply;
mod choice;
mod command;
mod coordinator;
mod enforcer;
mod journal;
mod lock_detection;
mod observe;
mod plan;
mod policy;
mod report;
#[cfg(test)]
mod tests;
mod time;

pub use command::{EnforcerCommand, EnforcerTask, RestoreTrigger};
pub use coordinator::{EnforcementCoordinator, LockError, NodeLock};
pub use enforcer::{Device, Enforcer, PassResult};
use journal::Journal;
pub use journal::{
    data::{ActiveCap, JournalData, JournalEntry},
    store::{JournalStore, MemoryStore, StoreLockGuard},
};
use observe::state::ObservedState;
pub use observe::{
    UNLISTED_PROCESS,
    state::{DriftCause, ValueSource},
};
use plan::desired::TargetMode;
pub use plan::{
    desired::{DesiredState, SettingTarget, TargetInputs, ValidationError},
    power_budget::{BudgetDivision, PowerState},
};
pub use policy::{
    CapValue, ClockMechanism, ClockValue, ExitAction, GpuSelector, Mode, Policy, PowerCap, Rule,
    hold::{ActiveHolds, Hold, HoldScope},
    users::GpuUsers,
};
use report::status::EnforcementStatus;
pub use report::{
    EnforcementReport, EnforcementState, SettingReport, event::SettingEvent, status::TaskProgress,
};
pub(crate) use report::{event::SettingEventKind, reason::ReasonCode};
pub use time::Timestamp;
