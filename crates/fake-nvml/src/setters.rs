//! The setters. Every attempt is logged, whether or not it changes anything.

use gpuwarden_device::{Error, SettingKind, WriteOperation};

use crate::{call::*, hardware, hardware::FakeGpuState};

fn apply_write(call: &CallContext, log_line: String, write: WriteOperation) -> NvmlResult {
    let _lock = (call.driver.write_latency_ms > 0).then(|| DRIVER_LOCK.lock());
    std::thread::sleep(std::time::Duration::from_millis(call.driver.write_latency_ms));
    let state_path = get_state_path(&format!("gpu-{}.json", call.gpu_number));
    let result = hardware::edit_state_file(&state_path, |gpu: &mut FakeGpuState| {
        gpu.energy = gpu.compute_current_energy();
        gpu.model.apply_write(&write)
    });
    append_log_line("writes.log", &format!("gpu{} {log_line}", call.gpu_number));
    result.map_err(|error| match error {
        Error::PermissionDenied => NO_PERMISSION,
        Error::Unsupported
            if matches!(
                write,
                WriteOperation::Application { .. } | WriteOperation::ResetApplication
            ) =>
        {
            DEPRECATED
        }
        Error::Unsupported => NOT_SUPPORTED,
        _ => INVALID_ARGUMENT,
    })
}

device_calls! { call;
    nvmlDeviceSetApplicationsClocks(memory: u32, sm: u32) {
        apply_write(&call, format!("application {sm} {memory}"), WriteOperation::Application { sm, memory })?
    }
    nvmlDeviceResetApplicationsClocks() { apply_write(&call, "reset application".into(), WriteOperation::ResetApplication)? }
    nvmlDeviceSetGpuLockedClocks(min: u32, max: u32) {
        let write = if min < max { WriteOperation::SmCeiling { min_mhz: min, max_mhz: max } } else { WriteOperation::Lock { clock: SettingKind::Sm, mhz: max } };
        apply_write(&call, format!("lock sm {min} {max}"), write)?
    }
    nvmlDeviceResetGpuLockedClocks() { apply_write(&call, "unlock sm".into(), WriteOperation::Unlock { clock: SettingKind::Sm, restore_range: None })? }
    nvmlDeviceSetMemoryLockedClocks(min: u32, max: u32) {
        apply_write(&call, format!("lock memory {min} {max}"), WriteOperation::Lock { clock: SettingKind::Memory, mhz: max })?
    }
    nvmlDeviceResetMemoryLockedClocks() {
        apply_write(&call, "unlock memory".into(), WriteOperation::Unlock { clock: SettingKind::Memory, restore_range: None })?
    }
    nvmlDeviceSetPowerManagementLimit(milliwatts: u32) {
        apply_write(&call, format!("power {milliwatts}"), WriteOperation::PowerLimit { milliwatts })?
    }
}
