//! Runs the [`SummaryLog`] of the service, from the control loop and at exit.

use parking_lot::Mutex;

use super::SummaryLog;
use crate::{collector::Collector, snapshot::DeviceTable};

/// The log is loaded at its first use, since an older service keeps it during standby.
#[derive(Default)]
pub(super) struct SummaryLogger(Mutex<Option<SummaryLog>>);

impl SummaryLogger {
    pub(super) fn log_ended_workloads(&self, collector: &Collector) {
        // A call that is blocked on a file must not delay the exit.
        let Some(mut log) = self.0.try_lock() else { return };
        let devices = collector.store.with_devices(DeviceTable::clone);
        if devices.is_ready && !collector.get_control().is_standby {
            let state_directory = collector.config.state_directory.as_ref();
            log.get_or_insert_with(|| state_directory.map_or_default(SummaryLog::load_from))
                .log_ended_workloads(&devices, state_directory);
        }
    }
}
