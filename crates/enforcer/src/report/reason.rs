//! Reason codes for a GPU's enforcement state.

use serde::{Deserialize, Serialize};

/// The stable identifier of a reason. Alerts and scripts match this, since the text can change.
#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub(crate) enum ReasonCode {
    /// A hold, a run or a Slurm job controls a setting.
    Held,
    /// The holds or the Slurm jobs cannot be read.
    StateUnreadable,
    /// The GPU's settings or limits cannot be read, or its journal cannot be used.
    ReadFailed,
    /// A write has failed, or has had no effect.
    WriteFailed,
    /// This service does not hold the node lock.
    NotEnforcer,
    /// The mode is no longer `on`, and the restore is incomplete.
    RestorePending,
    /// The correction budget is exhausted.
    BudgetSpent,
    /// The GPU is never written, such as a virtual GPU or a MIG parent.
    ReadOnly,
    /// The policy has a value that this GPU does not support.
    ValueRejected,
    /// The rule depends on the GPU's pods, and the kubelet has not responded.
    KubeletPending,
    /// A total cannot be validated and divided until every GPU has been polled.
    TotalPending,
    /// The GPU does not support a power cap.
    CapUnsupported,
    /// The driver reports no setting.
    NoSettings,
    /// A write is needed, and this is a dry run.
    DryRun,
    /// A write is needed, and will be made.
    CorrectionDue,
    /// A setting has drifted, and the policy does not correct that.
    NotCorrected,
}
