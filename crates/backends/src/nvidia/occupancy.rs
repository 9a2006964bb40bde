//! Reads the MIG devices and processes of a GPU from NVML, for `gpu_mig_info`, `gpu_mig_memory_*`,
//! `gpu_processes` and `gpu_process_*`.

use std::collections::{BTreeMap, HashMap};

use gpuwarden_device::{
    GpuProcess, MigDevice, filter_16_bit_sentinel, filter_sentinel, readings::MemoryUsage,
};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings::nvmlProcessInfo_t;

use super::{
    calls::{NvmlCaller, is_rejection},
    raw::{NvmlHandle, ProcessKind},
    telemetry::convert_memory,
};

const MAX_MIG_DEVICES: u32 = 64;

/// Queries the MIG handles on every call, since repartitioning invalidates them.
pub(crate) fn list_mig_devices(caller: &mut NvmlCaller) -> Vec<(MigDevice, MemoryUsage)> {
    let mut mig_devices = Vec::new();
    let slot_count = caller
        .query_integer(0, |gpu| gpu.as_device().mig_device_count())
        .unwrap_or(0)
        .min(MAX_MIG_DEVICES);
    for index in 0..slot_count {
        // A concurrently destroyed MIG device causes various errors, none of which is permanent.
        let Some(Some((instance, memory))) =
            caller.query_value(|gpu| match read_mig_device(gpu, index, slot_count) {
                Err(
                    error @ (NvmlError::GpuLost
                    | NvmlError::Uninitialized
                    | NvmlError::Timeout
                    | NvmlError::Unknown),
                ) => Err(error),
                result => Ok(result.ok()),
            })
        else {
            continue;
        };
        mig_devices.push((instance, memory));
    }
    mig_devices
}

fn read_mig_device(
    parent: &NvmlHandle,
    index: u32,
    slot_count: u32,
) -> Result<(MigDevice, MemoryUsage), NvmlError> {
    let device = parent.get_mig_device(index)?;
    // The device name ends with the profile: "NVIDIA H100 80GB HBM3 MIG 1g.10gb".
    let name = device.read_name().unwrap_or_default();
    let profile = name.rsplit_once("MIG ").map_or("", |(_, profile)| profile).into();
    let instance =
        MigDevice::new(device.read_gpu_instance_id()?, device.read_uuid()?, profile, slot_count);
    let memory = device.as_device().memory_info().ok();
    Ok((
        instance,
        memory.map_or_default(|memory| convert_memory(memory.total, memory.used, memory.free)),
    ))
}

fn list_all_processes(gpu: &NvmlHandle) -> Result<Vec<nvmlProcessInfo_t>, NvmlError> {
    let list_if_supported = |kind| match gpu.list_processes(kind) {
        Err(error) if is_rejection(&error) => Ok(Vec::new()),
        result => result,
    };
    let mut processes = gpu.list_processes(ProcessKind::Compute)?;
    // MPS clients exist only while the MPS server, a compute process, is running.
    if !processes.is_empty() {
        processes.extend(list_if_supported(ProcessKind::Mps)?);
    }
    processes.extend(list_if_supported(ProcessKind::Graphics)?);
    Ok(processes)
}

/// In MIG mode, listing the parent's processes requires privileges. Listing each MIG device's does
/// not.
fn list_mig_processes(parent: &NvmlHandle) -> Result<Vec<nvmlProcessInfo_t>, NvmlError> {
    let mut processes = Vec::new();
    for index in 0..parent.as_device().mig_device_count()?.min(MAX_MIG_DEVICES) {
        if let Ok(device) = parent.get_mig_device(index) {
            let instance_id = device.read_gpu_instance_id()?;
            processes.extend(
                list_all_processes(&device)?
                    .into_iter()
                    .map(|info| nvmlProcessInfo_t { gpuInstanceId: instance_id, ..info }),
            );
        }
    }
    Ok(processes)
}

pub(crate) fn list_processes(
    caller: &mut NvmlCaller,
    is_mig_parent: bool,
) -> Option<Vec<GpuProcess>> {
    let processes = caller.query_value(|gpu| match list_all_processes(gpu) {
        Err(NvmlError::NoPermission) if is_mig_parent => list_mig_processes(gpu),
        result => result,
    })?;
    // A process that does both compute and graphics is in both lists, with the same memory.
    let memory_by_process: BTreeMap<_, _> = processes
        .into_iter()
        .map(|info| ((info.pid, info.gpuInstanceId), info.usedGpuMemory))
        .collect();
    let build_process = |((pid, instance_id), memory)| GpuProcess {
        pid,
        memory_bytes: filter_sentinel(memory),
        instance_id: filter_16_bit_sentinel(instance_id),
    };
    Some(memory_by_process.into_iter().map(build_process).collect())
}

/// Returns each process's mean utilization over the samples after `since_us`, and advances
/// `since_us` to the newest sample.
pub(crate) fn read_process_utilization(
    caller: &mut NvmlCaller,
    since_us: &mut u64,
) -> Option<HashMap<u32, f64>> {
    let samples = caller.query_value(|gpu| match gpu.read_process_samples(*since_us) {
        Err(NvmlError::NotFound) => Ok(Vec::new()),
        samples => samples,
    })?;
    let mut sums = HashMap::<u32, (f64, f64)>::new();
    for sample in samples {
        *since_us = sample.timeStamp.max(*since_us);
        let (sum, count) = sums.entry(sample.pid).or_default();
        // A sentinel makes the mean NaN, which is not exported.
        *sum += if sample.smUtil <= 100 { f64::from(sample.smUtil) / 100.0 } else { f64::NAN };
        *count += 1.0;
    }
    Some(sums.into_iter().map(|(pid, (sum, count))| (pid, sum / count)).collect())
}
