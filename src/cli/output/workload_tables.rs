//! The MIG instance table and the process table of `status`.

use std::{collections::BTreeMap, path::Path};

use super::{GpuStatus, table};
use crate::{
    accounting::{Allocation, ProcessUsage},
    cli::process::ProcessInfo,
};

pub(crate) fn format_mig_table(gpus: &[GpuStatus]) -> String {
    let mut rows = Vec::new();
    for GpuStatus { label: gpu_label, state: gpu, .. } in gpus {
        let devices = gpu.readings.mig_devices.iter();
        let memory_by_id: BTreeMap<_, _> =
            devices.map(|(instance, memory)| (instance.id, *memory)).collect();
        let instances_by_id: BTreeMap<_, _> =
            gpu.mig_devices.iter().map(|instance| (instance.id, instance)).collect();
        for (id, instance) in instances_by_id {
            let usage = memory_by_id.get(&id).copied().unwrap_or_default();
            let [used, total] = [usage.used_bytes, usage.total_bytes]
                .map(|bytes| format_byte_size(bytes.map(|bytes| bytes as u64)));
            let memory = format!("{used} of {total}");
            rows.push([format_device_label(gpu_label, Some(id)), instance.profile.clone(), memory]);
        }
    }
    if rows.is_empty() {
        String::new()
    } else {
        table::format_table(["SLICE", "PROFILE", "MEMORY"], rows)
    }
}

pub(crate) fn format_process_table(gpus: &[GpuStatus], procfs: &Path, width: usize) -> String {
    let mut rows = Vec::new();
    let placeholder = || "-".to_owned();
    for GpuStatus { label: gpu_label, state: gpu, .. } in gpus {
        let processes = gpu.processes.as_deref().unwrap_or_default();
        for process in processes {
            // A simulated GPU's PIDs may belong to unrelated processes in `procfs`.
            let info = if gpu.identity.is_simulated {
                None
            } else {
                ProcessInfo::read_from_procfs(procfs, process.pid)
            };
            let (user, command) =
                info.map_or((placeholder(), placeholder()), |info| (info.user, info.command));
            let workload = process
                .workload
                .as_ref()
                .or(process.owner.as_ref())
                .map_or_else(placeholder, ToString::to_string);
            rows.push([
                format_device_label(gpu_label, process.mig_instance),
                process.pid.to_string(),
                user,
                command,
                format_byte_size(process.memory_bytes),
                workload,
            ]);
        }
        let has_process = |allocation: &Allocation| {
            let has_same_owner =
                |process: &ProcessUsage| process.workload.as_ref() == Some(&allocation.owner);
            processes.iter().any(has_same_owner)
        };
        for Allocation { owner, mig_instance, .. } in
            gpu.list_allocations().into_iter().filter(|allocation| !has_process(allocation))
        {
            rows.push([
                format_device_label(gpu_label, mig_instance),
                placeholder(),
                placeholder(),
                placeholder(),
                placeholder(),
                owner.to_string(),
            ]);
        }
    }
    if rows.is_empty() {
        return String::new();
    }
    table::format_wrapped_table(
        ["GPU", "PID", "USER", "PROCESS", "MEMORY", "POD OR JOB"],
        rows,
        width,
    )
}

fn format_device_label(gpu: &str, instance: Option<u32>) -> String {
    format!("{gpu}{}", instance.map_or_default(|id| format!("/{id}")))
}

fn format_byte_size(bytes: Option<u64>) -> String {
    match bytes {
        None => "-".into(),
        Some(bytes) if bytes < 1 << 30 => format!("{} MiB", bytes >> 20),
        Some(bytes) => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}
