//! The only code that calls NVML's setters.

use gpuwarden_device::{
    DeviceWriter, Error, GpuIdentity, PciAddress, Result, SettingKind, WriteOperation,
};
use nvml_wrapper::enums::device::GpuLockedClocksSetting;

use super::{
    calls::{NvmlCaller, convert_error},
    properties::read_uuid_and_address,
    raw::NvmlHandle,
};
use crate::bus::format_identity_mismatch;

pub(crate) struct NvidiaWriter {
    caller: NvmlCaller,
    expected_identity: (String, Option<PciAddress>),
}

impl NvidiaWriter {
    pub(crate) fn new(handle: NvmlHandle, gpu: &GpuIdentity) -> Self {
        Self {
            caller: NvmlCaller::new(handle),
            expected_identity: (gpu.uuid.clone(), gpu.pci_bus_id),
        }
    }
}

impl DeviceWriter for NvidiaWriter {
    fn apply_write(&mut self, write: &WriteOperation) -> Result<()> {
        let actual_identity = read_uuid_and_address(&mut self.caller);
        self.caller.finish_strict_batch()?;
        if actual_identity != self.expected_identity {
            return Err(Error::DriverUnavailable(format!(
                "NVML handle mismatch: {}",
                format_identity_mismatch(&self.expected_identity, &actual_identity)
            )));
        }
        let mut device = self.caller.handle.as_device();
        match *write {
            WriteOperation::Application { sm, memory } => {
                device.set_applications_clocks(memory, sm)
            }
            WriteOperation::ResetApplication => device.reset_applications_clocks(),
            WriteOperation::Lock { clock: SettingKind::Memory, mhz } => {
                device.set_mem_locked_clocks(mhz, mhz)
            }
            WriteOperation::Lock { mhz: min_clock_mhz @ max_clock_mhz, .. }
            | WriteOperation::SmCeiling { min_mhz: min_clock_mhz, max_mhz: max_clock_mhz } => {
                device.set_gpu_locked_clocks(GpuLockedClocksSetting::Numeric {
                    min_clock_mhz,
                    max_clock_mhz,
                })
            }
            WriteOperation::Unlock { clock: SettingKind::Memory, .. } => {
                device.reset_mem_locked_clocks()
            }
            WriteOperation::Unlock { .. } => device.reset_gpu_locked_clocks(),
            WriteOperation::PowerLimit { milliwatts } => {
                device.set_power_management_limit(milliwatts)
            }
        }
        .map_err(convert_error)
    }
}
