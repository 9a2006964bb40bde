//! Acquires the leases for a run that changes settings, unless another workload uses a GPU.

use std::time::{Duration, Instant};

use anyhow::bail;
use gpuwarden_device::SettingKind;
use gpuwarden_enforcer::Rule;

use crate::{
    cli::{
        args::RunOptions,
        pin,
        pin::LeaseAttempt,
        session::{Discovery, GpuSession},
        users,
    },
    log::print_message,
    service::AppContext,
    state::Lease,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) fn acquire_leases(
    context: &AppContext,
    discovery: &Discovery,
    sessions: &mut [GpuSession],
    options: &RunOptions,
) -> anyhow::Result<Vec<Lease>> {
    let start_time = Instant::now();
    let mut has_printed_message = false;
    let gpus: Vec<_> = sessions.iter().map(|session| session.identity.clone()).collect();
    loop {
        let users = if options.force {
            Vec::new()
        } else {
            users::describe_gpu_users(context, discovery, sessions)?
        };
        let conflict = if users.is_empty() {
            match pin::try_acquire_leases(&discovery.config, &gpus)? {
                LeaseAttempt::Acquired(leases) => return Ok(leases),
                LeaseAttempt::Conflict(message) => message,
            }
        } else {
            users.join("; ")
        };
        match options.wait {
            None if users.is_empty() => {
                bail!("{conflict}; use --wait to wait until that run exits")
            }
            None => {
                bail!(
                    "{conflict}; use --wait to wait until it is free, or --force to change it anyway"
                )
            }
            Some(Some(timeout)) if start_time.elapsed() >= timeout => {
                bail!("{conflict}, after waiting for {}", humantime::format_duration(timeout))
            }
            Some(_) if has_printed_message => {}
            Some(_) => print_message(&format!("waiting: {conflict}")),
        }
        has_printed_message = true;
        std::thread::sleep(RETRY_INTERVAL);
    }
}

/// Fails if another process has locked a clock that `rule` sets. A lock has no getter, so one that a
/// run replaces cannot be restored.
pub(crate) fn ensure_no_foreign_lock(session: &mut GpuSession, rule: &Rule) -> anyhow::Result<()> {
    for clock in SettingKind::CLOCKS.into_iter().filter(|clock| rule.get_value(*clock).is_some()) {
        // A failed read also fails the pin, with a more specific error.
        if let Ok(Some(mhz)) = session.detect_foreign_lock(clock) {
            bail!(
                "{}: another process has locked the {clock} clock at {mhz} MHz, and this run could not restore that lock; release it first",
                session.identity
            );
        }
    }
    Ok(())
}
