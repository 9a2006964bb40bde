//! The only code that writes to amdgpu. It never sends `r`, which would discard voltage tuning.

use std::io::ErrorKind;

use gpuwarden_device::{
    ClockRange, DeviceWriter, Error, GpuIdentity, PciAddress, Result, SettingKind, WriteOperation,
};

use super::{
    clocks::{
        ClockInterface, OVERDRIVE_FILE, OverdriveTable, PERFORMANCE_LEVEL_FILE, read_settings,
    },
    sysfs::SysfsAttributes,
};
use crate::bus::format_identity_mismatch;

const MANUAL_LEVEL: &str = "manual";
const DETERMINISM_LEVEL: &str = "perf_determinism";

/// Writes the clock bounds and power cap of one AMD GPU through its sysfs attributes.
pub struct AmdWriter<F> {
    files: F,
    expected_identity: (String, Option<PciAddress>),
}

impl<F: SysfsAttributes> AmdWriter<F> {
    /// Creates a writer that verifies the UUID and PCI address of `gpu` before each write.
    pub fn new(files: F, gpu: &GpuIdentity) -> Self {
        Self { files, expected_identity: (gpu.uuid.clone(), gpu.pci_bus_id) }
    }

    fn send_command(&self, file: &str, command: &str) -> Result<()> {
        self.files.write_attribute(file, command).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::Unsupported,
            // The driver returns EPERM, as opposed to EACCES, while the card is being reset.
            ErrorKind::PermissionDenied if error.raw_os_error() != Some(nix::libc::EPERM) => {
                Error::PermissionDenied
            }
            _ => Error::Other(format!("cannot write {command:?} to {file}: {error}")),
        })
    }

    fn select_level(&self, level: &str) -> Result<()> {
        if self.files.read_text(PERFORMANCE_LEVEL_FILE).as_deref() == Some(level) {
            Ok(())
        } else {
            self.send_command(PERFORMANCE_LEVEL_FILE, level)
        }
    }

    fn commit_commands(&self, commands: &[String]) -> Result<()> {
        commands
            .iter()
            .map(String::as_str)
            .chain(["c"])
            .try_for_each(|command| self.send_command(OVERDRIVE_FILE, command))
    }

    /// Writes both bounds, because staged bounds persist across a reset. The order matters, since
    /// some chips validate each bound against the other when it is staged.
    fn commit_bounds(&self, min: u32, max: u32, table: &OverdriveTable) -> Result<()> {
        let (old_min, old_max) = table.get_bounds(SettingKind::Sm).ok_or(Error::Unsupported)?;
        let allowed_min =
            table.get_allowed_range(SettingKind::Sm).map_or(0, |(allowed_min, _)| allowed_min);
        // The factory lower bound can be below the driver's allowed range, and could not be
        // restored.
        if old_min < allowed_min {
            return self.commit_commands(&[format!("s 1 {max}")]);
        }
        let mut commands = [format!("s 0 {}", min.max(allowed_min)), format!("s 1 {max}")];
        if min > old_max {
            commands.reverse();
        }
        self.commit_commands(&commands)
    }

    fn set_instinct_bounds(
        &self,
        min: u32,
        max: u32,
        level: &str,
        table: &OverdriveTable,
    ) -> Result<()> {
        self.select_level(level)?;
        match level {
            MANUAL_LEVEL => self.commit_bounds(min, max, table),
            DETERMINISM_LEVEL => self.commit_commands(&[format!("s 1 {max}")]),
            // Any other level sets the bounds itself.
            _ => Ok(()),
        }
    }

    /// Bounds the clock from `min_mhz` to `mhz`, which are equal for a lock at one clock.
    fn lock_sm_clock(&self, min_mhz: u32, mhz: u32, table: &OverdriveTable) -> Result<()> {
        let current_range = read_settings(&self.files).range.sm.ok_or(Error::Unsupported)?;
        match table.detect_interface() {
            ClockInterface::Instinct
                if current_range.level.as_deref() == Some(DETERMINISM_LEVEL) =>
            {
                self.set_instinct_bounds(mhz, mhz, DETERMINISM_LEVEL, table)
            }
            // `manual` requires `min < max`, so only `perf_determinism` can lock the lowest clock.
            ClockInterface::Instinct => self
                .set_instinct_bounds(min_mhz.min(mhz - 1), mhz, MANUAL_LEVEL, table)
                .or_else(|_| self.set_instinct_bounds(mhz, mhz, DETERMINISM_LEVEL, table)),
            // A forced level would override the bounds.
            _ if !current_range.is_forced => self.commit_bounds(min_mhz, mhz, table),
            _ => self.commit_bounds(min_mhz, mhz, table).and_then(|()| self.select_level("auto")),
        }
    }

    fn restore_sm_clock(
        &self,
        ClockRange { min, max, level, .. }: &ClockRange,
        table: &OverdriveTable,
    ) -> Result<()> {
        if table.detect_interface() == ClockInterface::Instinct {
            return self.set_instinct_bounds(*min, *max, level.as_deref().unwrap_or("auto"), table);
        }
        self.commit_bounds(*min, *max, table)?;
        level.as_deref().map_or(Ok(()), |level| self.select_level(level))
    }
}

impl<F: SysfsAttributes> DeviceWriter for AmdWriter<F> {
    fn apply_write(&mut self, write: &WriteOperation) -> Result<()> {
        let actual_identity = (self.files.read_uuid(), self.files.read_amdgpu_address());
        if actual_identity != self.expected_identity {
            return Err(Error::DriverUnavailable(format!(
                "sysfs device mismatch: {}",
                format_identity_mismatch(&self.expected_identity, &actual_identity)
            )));
        }
        let table = OverdriveTable::from_files(&self.files);
        match (write, table.detect_interface()) {
            (WriteOperation::PowerLimit { milliwatts }, _) => {
                let hwmon = self.files.find_hwmon_path().ok_or(Error::Unsupported)?;
                self.send_command(
                    &format!("{hwmon}/power1_cap"),
                    &(u64::from(*milliwatts) * 1000).to_string(),
                )
            }
            (_, ClockInterface::Unsettable(_)) => Err(Error::Unsupported),
            (WriteOperation::Lock { clock: SettingKind::Sm, mhz }, _) => {
                self.lock_sm_clock(*mhz, *mhz, &table)
            }
            (WriteOperation::SmCeiling { min_mhz, max_mhz }, _) => {
                self.lock_sm_clock(*min_mhz, *max_mhz, &table)
            }
            (WriteOperation::Unlock { clock: SettingKind::Sm, restore_range: Some(range) }, _) => {
                self.restore_sm_clock(range, &table)
            }
            (
                WriteOperation::Lock { mhz, .. }
                | WriteOperation::Unlock { restore_range: Some(ClockRange { max: mhz, .. }), .. },
                ClockInterface::Bounds,
            ) => self.commit_commands(&[format!("m 1 {mhz}")]),
            _ => Err(Error::Unsupported),
        }
    }
}
