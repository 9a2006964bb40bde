//! Runs the gpuwarden binary on a fake node. Shared by the black-box tests and the benchmarks.
//!
//! Every command gets its own NVML library, kernel log, sysfs and `state_dir`, so none accesses
//! the host's.

pub mod http_server;
pub mod kubelet;
mod node;
pub mod nvml;
pub mod profiles;
mod scrape;
mod service;
pub mod tls;

use std::time::{Duration, Instant};

pub use gpuwarden_fake_nvml::hardware;
pub use hardware::NvmlFault;
pub use node::{CommandOutput, TestNode};
pub use scrape::Scrape;
pub use service::ServiceProcess;

/// The timeout of every wait. Only a failing test reaches it, so it is long enough for a loaded
/// machine.
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// Calls `check` until it returns `Ok`. Panics with its last error after `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_until<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        match check() {
            Ok(value) => return value,
            Err(last_error) => {
                assert!(Instant::now() < deadline, "timed out after {WAIT_TIMEOUT:?}: {last_error}")
            }
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

#[track_caller]
pub fn wait_until_equal<T: PartialEq<U> + std::fmt::Debug, U: std::fmt::Debug>(
    mut get_actual: impl FnMut() -> T,
    expected: U,
) {
    wait_until(|| {
        let actual = get_actual();
        if actual == expected {
            Ok(())
        } else {
            Err(format!("expected {expected:?}, found {actual:?}"))
        }
    });
}
