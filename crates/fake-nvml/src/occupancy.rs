//! MIG devices and processes.

use gpuwarden_backends::sim::SimMigDevice;
use nvml_wrapper_sys::bindings as sys;

use crate::call::*;

const MAX_MIG_DEVICE_COUNT: u32 = 7;
/// The size of `nvmlProcessInfo_v2_t`.
const V2_PROCESS_ENTRY_BYTES: usize = 24;

/// Returns the MIG device that `call.handle` refers to, or `None` for a GPU handle.
pub(crate) fn find_mig_device(call: &CallContext) -> NvmlResult<Option<&SimMigDevice>> {
    let find_by_index =
        |index| call.gpu.model.mig_devices.iter().flatten().nth(index).ok_or(INVALID_ARGUMENT);
    call.mig_index.map(find_by_index).transpose()
}

/// Writes the process list to `buffer`. As in NVML, `entry_bytes` is the driver's entry size, which
/// can differ from the caller's.
fn write_process_list(
    call: &CallContext,
    max_process_count: usize,
    entry_bytes: usize,
    count: &mut u32,
    mut buffer: OutputArray<u8>,
) -> NvmlResult {
    let instance_id = find_mig_device(call)?.map(|mig_device| mig_device.id);
    if instance_id.is_none() && call.gpu.hides_processes {
        return Err(NO_PERMISSION);
    }
    let processes = call.gpu.model.processes.iter().take(max_process_count);
    let processes: Vec<_> = processes
        .filter(|process| instance_id.is_none() || process.instance_id == instance_id)
        .collect();
    if (std::mem::replace(count, processes.len() as u32) as usize) < processes.len() {
        return Err(INSUFFICIENT_SIZE);
    }
    for (entry, process) in
        buffer.as_mut_slice(*count * entry_bytes as u32).chunks_mut(entry_bytes).zip(processes)
    {
        entry.fill(0xff);
        entry[..4].copy_from_slice(&process.pid.to_ne_bytes());
        entry[8..16].copy_from_slice(&process.memory_bytes.to_ne_bytes());
        entry[16..20].copy_from_slice(&process.instance_id.unwrap_or(u32::MAX).to_ne_bytes());
    }
    Ok(())
}

device_calls! { call;
    nvmlDeviceGetMaxMigDeviceCount(count: &mut u32) { *count = if call.gpu.model.mig_devices.is_some() { MAX_MIG_DEVICE_COUNT } else { 0 } }
    nvmlDeviceGetGpuInstanceId(id: &mut u32) { *id = find_mig_device(&call)?.ok_or(NOT_SUPPORTED)?.id }
    nvmlDeviceGetComputeRunningProcesses_v3(count: &mut u32, buffer: OutputArray<u8>) {
        write_process_list(&call, usize::MAX, call.driver.release.process_entry_bytes, count, buffer)?
    }
    // The first process has both a graphics and a compute context, so it is in both lists.
    nvmlDeviceGetGraphicsRunningProcesses_v3(count: &mut u32, buffer: OutputArray<u8>) {
        write_process_list(&call, 1, call.driver.release.process_entry_bytes, count, buffer)?
    }
    nvmlDeviceGetMPSComputeRunningProcesses_v3(count: &mut u32, buffer: OutputArray<u8>) { write_process_list(&call, 0, V2_PROCESS_ENTRY_BYTES, count, buffer)? }
    nvmlDeviceGetComputeRunningProcesses_v2(count: &mut u32, buffer: OutputArray<u8>) { write_process_list(&call, usize::MAX, V2_PROCESS_ENTRY_BYTES, count, buffer)? }
    nvmlDeviceGetGraphicsRunningProcesses_v2(count: &mut u32, buffer: OutputArray<u8>) { write_process_list(&call, 1, V2_PROCESS_ENTRY_BYTES, count, buffer)? }
    nvmlDeviceGetMPSComputeRunningProcesses_v2(count: &mut u32, buffer: OutputArray<u8>) { write_process_list(&call, 0, V2_PROCESS_ENTRY_BYTES, count, buffer)? }
    nvmlDeviceGetProcessUtilization(samples: OutputArray<sys::nvmlProcessUtilizationSample_t>, count: &mut u32, last_timestamp: u64) {
        call.gpu.model.sample_activity().utilization.ok_or(NOT_SUPPORTED)?;
        let active_processes = call.gpu.model.processes.iter().filter(|process| process.utilization_percent > 0);
        let process_samples: Vec<_> = active_processes
            .map(|process| sys::nvmlProcessUtilizationSample_t {
                pid: process.pid,
                timeStamp: last_timestamp + 1,
                smUtil: process.utilization_percent,
                memUtil: 0,
                encUtil: 0,
                decUtil: 0,
            })
            .collect();
        process_samples.first().ok_or(NOT_FOUND)?;
        samples.write_items(count, &process_samples)?
    }
}
