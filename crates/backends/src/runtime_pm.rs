//! The runtime power management state of a PCI device, from sysfs.

use std::path::Path;

/// Whether the PCI device at the sysfs `device_path` is runtime-suspended. The read does not resume it.
pub fn is_suspended(device_path: &Path) -> bool {
    std::fs::read(device_path.join("power/runtime_status"))
        .is_ok_and(|status| status.starts_with(b"suspend"))
}
