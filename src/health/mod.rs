//! GPU health: the fault declarations, fault detection, and the evaluation of each GPU's status.
//!
//! ```text
//! readings ──checks──▶ ┌────────────┐
//! driver events ─────▶ │ FaultState │ ──evaluate_health──▶ metrics, JSON, commands, Node condition
//! kernel log ─rules──▶ └────────────┘
//! ```

mod card_store;
mod checks;
mod diagnostic;
mod event_time;
mod events;
mod fault_state;
mod faults;
mod links;
mod log_handler;
mod log_reader;
mod monitor;
mod overrides;
mod reference;
mod report;
mod rules;
mod status;
mod storage;

pub(crate) use card_store::{CardRecord, CardStore};
pub(crate) use checks::PollObservation;
pub(crate) use diagnostic::DiagnosticRecord;
pub(crate) use event_time::EventTime;
pub(crate) use events::EventListener;
pub(crate) use fault_state::{
    ClearRequest, DatedEvidence, FaultState, StoredFaultState, XidSource,
};
pub use faults::Fault;
pub(crate) use faults::{RemediationAction, Severity, Subsystem};
pub(crate) use log_handler::{GpuSource, LogHandler};
pub(crate) use log_reader::KernelLogReader;
pub(crate) use monitor::{FaultTable, HealthMonitor, NVSWITCH_LOCATION};
pub(crate) use overrides::HealthOverrides;
pub use reference::render_reference_page;
pub(crate) use report::{GpuHealth, NodeHealth};
pub(crate) use rules::codes::ErrorCode;
#[cfg(feature = "fuzzing")]
pub(crate) use rules::kernel_log::KernelLogRecord;
pub(crate) use status::{
    Availability, FaultReport, HealthInputs, HealthState, HealthStatus, evaluate_health,
};
