//! The pods and jobs of the demo's simulated GPUs.

use std::{sync::Arc, time::Duration};

use gpuwarden_backends::sim::{
    SimGpu,
    demo::{DemoScenario, PIDS_PER_GPU, build_gpu, get_scenario},
};

use super::{
    DeviceAssignment, DeviceClaims, JobDevice, OwnerResolver, PodMetadata, PodTable, SlurmJob,
    WorkloadOwner,
};

fn build_owner(index: u32, process_index: u32) -> WorkloadOwner {
    let build_pod = |namespace: &str, pod: String| WorkloadOwner {
        namespace: namespace.into(),
        pod,
        container: "main".into(),
        ..WorkloadOwner::default()
    };
    match get_scenario(index) {
        DemoScenario::Training | DemoScenario::Overheating => {
            build_pod("research", format!("pretrain-{index}"))
        }
        DemoScenario::Shared | DemoScenario::Partitioned => {
            build_pod("serving", format!("inference-{index}-{process_index}"))
        }
        DemoScenario::Drifting => build_pod("research", format!("finetune-{index}")),
        DemoScenario::AllocatedIdle => build_pod("notebooks", format!("jupyter-{index}")),
        DemoScenario::SlurmJob => {
            WorkloadOwner { job_id: (4200 + index).to_string(), ..WorkloadOwner::default() }
        }
    }
}

/// Resolves the owners of the demo's simulated processes, which have no cgroups.
pub(crate) struct DemoOwners;

impl OwnerResolver for DemoOwners {
    fn resolve_owners(&self, pids: &[u32]) -> Vec<Option<WorkloadOwner>> {
        pids.iter().map(|pid| Some(build_owner(pid / PIDS_PER_GPU, pid % PIDS_PER_GPU))).collect()
    }
}

/// Simulates the allocations from the kubelet and the Slurm prologs for `gpu_count` GPUs.
pub(crate) fn build_demo_claims(gpu_count: u32) -> DeviceClaims {
    let build_job = |index| SlurmJob {
        owner: WorkloadOwner {
            user: "demo".into(),
            account: "physics".into(),
            partition: "gpu".into(),
            ..build_owner(index, 1)
        },
        sluid: String::new(),
        node_name: String::new(),
        device_numbers: vec![index as usize],
        devices: vec![JobDevice::Named(SimGpu::new(index).uuid)],
        start_time: Duration::ZERO,
    };
    let jobs = (0..gpu_count)
        .filter(|index| get_scenario(*index) == DemoScenario::SlurmJob)
        .map(build_job)
        .collect();
    let assignments = build_assignments(gpu_count);
    let pods = assignments.iter().map(|DeviceAssignment { owner, .. }| {
        let team = if owner.namespace == "serving" { "platform" } else { "models" };
        let labels = [("team".into(), team.into())].into();
        let key = PodTable::format_key(&owner.namespace, &owner.pod);
        (key, PodMetadata { labels, ..PodMetadata::default() })
    });
    DeviceClaims {
        pods: Arc::new(PodTable(pods.collect())),
        assignments: Some(assignments),
        jobs,
        ..DeviceClaims::default()
    }
}

fn build_assignments(gpu_count: u32) -> Vec<DeviceAssignment> {
    let build_gpu_assignments = |index: u32| {
        let gpu = build_gpu(index);
        let devices = match (get_scenario(index), gpu.mig_devices) {
            (DemoScenario::SlurmJob, _) => Vec::new(),
            (_, Some(mig_devices)) => mig_devices
                .into_iter()
                .take(2)
                .map(|mig_device| (format!("mig-{}", mig_device.profile), mig_device.uuid))
                .collect(),
            (DemoScenario::Shared, _) => (0..2)
                .map(|replica| ("gpu.shared".into(), format!("{}::{replica}", gpu.uuid)))
                .collect(),
            _ => vec![("gpu".into(), gpu.uuid)],
        };
        (1..).zip(devices).map(move |(process_index, (resource, device_id))| DeviceAssignment {
            owner: build_owner(index, process_index),
            resource: format!("nvidia.com/{resource}"),
            device_id,
        })
    };
    (0..gpu_count).flat_map(build_gpu_assignments).collect()
}
