//! Signal handling, leases and settling, for the commands that change a GPU temporarily.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Context;
use gpuwarden_device::{ActivitySample, GpuIdentity};
use nix::libc;
use signal_hook::{
    consts::*,
    iterator::{SignalsInfo, exfiltrator::WithOrigin},
};

use super::session::GpuSession;
use crate::{collector::CollectorConfig, state::Lease};

/// Maximum delay until a new setting takes effect on the current clock.
const SETTLING_TIMEOUT: Duration = Duration::from_millis(1500);
const SETTLING_POLL_INTERVAL: Duration = Duration::from_millis(20);
const TERMINATION_SIGNALS: [i32; 8] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU];

pub(crate) type Signals = SignalsInfo<WithOrigin>;

pub(crate) fn register_signal_handlers() -> std::io::Result<Signals> {
    // An ignored signal, as under nohup, must stay ignored for the child process to inherit that.
    Signals::new(
        TERMINATION_SIGNALS
            .into_iter()
            .filter(|signal| !is_signal_ignored(*signal))
            .chain([SIGCHLD]),
    )
}

/// Returns a pending signal from `TERMINATION_SIGNALS`, if there is one.
pub(crate) fn get_pending_termination_signal(signals: &mut Signals) -> Option<i32> {
    signals.pending().map(|origin| origin.signal).find(|signal| *signal != SIGCHLD)
}

#[allow(unsafe_code)]
fn is_signal_ignored(signal: i32) -> bool {
    // SAFETY: a zeroed `sigaction` is valid, and with a null new action the call only writes
    // `action`.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

pub(crate) enum LeaseAttempt {
    Acquired(Vec<Lease>),
    /// A message that names the GPU on which another run has the lease.
    Conflict(String),
}

/// Acquires a lease on every GPU in `gpus`, or on none.
pub(crate) fn try_acquire_leases(
    config: &CollectorConfig,
    gpus: &[Arc<GpuIdentity>],
) -> anyhow::Result<LeaseAttempt> {
    let deadline = Instant::now() + config.timing.hang_timeout;
    let mut leases = Vec::new();
    let Some(state_directory) = &config.state_directory else {
        return Ok(LeaseAttempt::Acquired(leases));
    };
    for gpu in gpus {
        let gpu_directory = state_directory.get_gpu_directory(gpu);
        let lease = gpu_directory.acquire_run_hold(deadline);
        match lease.with_context(|| format!("{gpu}: cannot write the lease in state_dir {}, which requires the service's user or root", state_directory.get_root().display()))? {
            Some(lease) => leases.push(lease),
            None => {
                let pid =
                    gpu_directory.read_run_pid().map_or_default(|pid| format!(" (process {pid})"));
                return Ok(LeaseAttempt::Conflict(format!(
                    "{gpu}: another gpuwarden run is using it{pid}"
                )));
            }
        }
    }
    Ok(LeaseAttempt::Acquired(leases))
}

/// Samples the GPU until `is_settled` returns true, and returns false after `SETTLING_TIMEOUT`. A
/// failed read is passed to `is_settled` as an empty sample.
pub(crate) fn wait_until_settled(
    session: &mut GpuSession,
    is_settled: impl Fn(&ActivitySample) -> bool,
) -> bool {
    let deadline = Instant::now() + SETTLING_TIMEOUT;
    while !is_settled(&session.read_sample().unwrap_or_default().activity) {
        if Instant::now() >= deadline {
            return false;
        }
        thread::sleep(SETTLING_POLL_INTERVAL);
    }
    true
}
