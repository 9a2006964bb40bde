//! `gpuwarden detach` and `gpuwarden attach`.

use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};

use crate::{
    cli::output::write_stdout,
    service::{AppContext, local_client, local_client::SnapshotReply},
    state::{LivenessSocket, SocketRole, StateDirectory},
};

/// Added to `poll.hang_timeout` to give the timeout for the confirmation.
const CONFIRMATION_MARGIN: Duration = Duration::from_secs(2);
const CONFIRMATION_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Stores the request and waits for every service to confirm it. The request is a file, so it also
/// applies to a service that starts later in this boot.
pub(crate) fn set_detached_and_wait(
    context: &AppContext,
    should_detach: bool,
) -> anyhow::Result<()> {
    ensure!(context.demo_gpu_count.is_none(), "simulated GPUs have no driver to detach from");
    let state_path = &context.config.state_dir;
    let state_directory = StateDirectory::open(state_path)?;
    state_directory.set_detached(should_detach).with_context(|| {
        format!("cannot update the detach request in state_dir {}", state_path.display())
    })?;
    let deadline = Instant::now() + context.config.poll.hang_timeout + CONFIRMATION_MARGIN;
    let is_confirmed = |reply: &anyhow::Result<SnapshotReply>| {
        reply.as_ref().is_ok_and(|SnapshotReply { snapshot, .. }| {
            if should_detach { snapshot.devices.is_closed() } else { !snapshot.devices.is_detached }
        })
    };
    let services = loop {
        let services = local_client::query_devices(&state_directory);
        // A service whose socket file was deleted is still running, and will recreate it.
        let has_unreachable_service =
            services.is_empty() && LivenessSocket::is_bound(&state_directory, SocketRole::Service);
        if !has_unreachable_service && services.iter().all(is_confirmed) {
            break services;
        }
        ensure!(
            Instant::now() < deadline,
            "the service did not confirm the request within poll.hang_timeout ({}); the request remains in effect, and a driver call may be hung",
            humantime::format_duration(context.config.poll.hang_timeout)
        );
        std::thread::sleep(CONFIRMATION_POLL_INTERVAL);
    };
    let message = match (should_detach, services.is_empty()) {
        (true, false) => "Detached: the service has closed every driver handle.".into(),
        (true, true) => format!(
            "No service is using {}. One that starts will wait for gpuwarden attach.",
            state_path.display()
        ),
        (false, false) => "Attached: the service is opening the drivers.".into(),
        (false, true) => format!(
            "No service is using {}. One that starts will open the drivers.",
            state_path.display()
        ),
    };
    Ok(write_stdout(message + "\n")?)
}

pub(crate) fn ensure_node_attached(context: &AppContext) -> anyhow::Result<()> {
    let is_detached = context.demo_gpu_count.is_none()
        && StateDirectory::open_read_only(&context.config.state_dir)?.is_detached();
    ensure!(!is_detached, "the node is detached; run gpuwarden attach first");
    Ok(())
}
