//! `gpuwarden hold` and `gpuwarden unhold`.

use std::{
    io,
    time::{Duration, Instant},
};

use anyhow::ensure;
use gpuwarden_device::GpuId;
use gpuwarden_enforcer::HoldScope;

use crate::{
    cli::{
        args::HoldArgs, output::write_stdout, select, snapshot_source, snapshot_source::DetailLevel,
    },
    service::{AppContext, local_client},
    state::{GpuDirectory, StateDirectory},
    time::read_timestamp,
};

const MAX_HOLD_DURATION: Duration = Duration::from_hours(366 * 24);

pub(crate) fn create_holds(context: &AppContext, args: &HoldArgs) -> anyhow::Result<()> {
    let HoldArgs { gpus, owner, only, duration } = args;
    ensure!(
        !duration.is_zero() && *duration <= MAX_HOLD_DURATION,
        "--for must be more than 0s and at most 366 days, got {}",
        humantime::format_duration(*duration)
    );
    let owner = owner.name.as_deref().unwrap_or_default();
    let scope = only.unwrap_or(HoldScope::All);
    let scope_prefix = only.map_or_default(|scope| format!("{scope} "));
    update_gpu_holds(context, &gpus.ids, |gpu, deadline| {
        gpu.acquire_timed_hold(owner, scope, read_timestamp().since_boot + *duration, deadline)?;
        Ok(format!("{scope_prefix}held for at least {}", humantime::format_duration(*duration)))
    })
}

pub(crate) fn release_holds(
    context: &AppContext,
    ids: &[GpuId],
    owner: Option<&str>,
) -> anyhow::Result<()> {
    update_gpu_holds(context, ids, |gpu, _| {
        gpu.release_holds(owner.unwrap_or_default())?;
        let remaining_holds: Vec<_> =
            gpu.load_active_holds(read_timestamp()).0.iter().map(ToString::to_string).collect();
        Ok(if remaining_holds.is_empty() {
            "not held".into()
        } else {
            format!("still held {}", remaining_holds.join(", and "))
        })
    })
}

/// Calls `update_holds` for each GPU in `ids`, and prints the message that it returns.
fn update_gpu_holds(
    context: &AppContext,
    ids: &[GpuId],
    update_holds: impl Fn(&GpuDirectory, Instant) -> io::Result<String>,
) -> anyhow::Result<()> {
    ensure!(
        context.demo_gpu_count.is_none(),
        "cannot hold simulated GPUs: --demo GPUs exist only inside one process"
    );
    let config = &context.config;
    let state_directory = StateDirectory::open(&context.config.state_dir)?;
    let snapshot = snapshot_source::query_or_poll_snapshot(context, DetailLevel::Basic)?;
    snapshot.devices.ensure_gpus()?;
    let deadline = Instant::now() + config.poll.hang_timeout;
    let mut errors = Vec::new();
    for gpu in select::select_gpus(&snapshot, ids)? {
        match update_holds(&state_directory.get_gpu_directory(&gpu), deadline) {
            Ok(message) => write_stdout(format!("{gpu}: {message}\n"))?,
            Err(error) => errors.push(format!("{gpu}: {error}")),
        }
    }
    local_client::notify_hold_change(&state_directory);
    ensure!(
        errors.is_empty(),
        "cannot update holds in state_dir {}: {}",
        config.state_dir.display(),
        errors.join("; ")
    );
    Ok(())
}
