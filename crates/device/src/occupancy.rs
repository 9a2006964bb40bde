//! The MIG devices and processes that the driver reports on a GPU.

/// The MIG devices and processes of one GPU. `P` is the process type.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceOccupancy<P = GpuProcess> {
    /// Empty unless MIG mode is enabled.
    pub mig_devices: Vec<MigDevice>,
    /// The processes on the GPU, or `None` if the driver does not list them.
    pub processes: Option<Vec<P>>,
    /// True if the driver supports listing processes, but the call failed.
    pub has_list_failed: bool,
}

impl Default for DeviceOccupancy {
    fn default() -> Self {
        Self { mig_devices: Vec::new(), processes: None, has_list_failed: false }
    }
}

/// A MIG device. Several may share a GPU instance.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct MigDevice {
    /// The GPU instance ID.
    pub id: u32,
    /// The UUID of the MIG device.
    pub uuid: String,
    /// The MIG profile name, such as `3g.40gb`.
    pub profile: String,
    /// The number of compute slices in the GPU instance.
    #[serde(rename = "size")]
    pub slice_count: u32,
    /// `slice_count` as a fraction of the GPU's compute slices.
    pub share: f64,
}

impl MigDevice {
    /// Derives the slice count from `profile`, such as `3g.40gb` or `1c.3g.40gb`. `gpu_slice_count`
    /// is the total for the GPU.
    pub fn new(id: u32, uuid: String, profile: String, gpu_slice_count: u32) -> Self {
        let profile_slice_count =
            profile.split('.').find_map(|part| part.strip_suffix('g')?.parse().ok());
        let slice_count = profile_slice_count.unwrap_or(1).min(gpu_slice_count);
        Self {
            id,
            uuid,
            profile,
            slice_count,
            share: f64::from(slice_count) / f64::from(gpu_slice_count),
        }
    }
}

/// A process that has a context on the GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct GpuProcess {
    /// The process ID that the driver reports.
    pub pid: u32,
    /// The device memory that the process has allocated, if the driver reports it.
    pub memory_bytes: Option<u64>,
    /// The ID of the GPU instance that the process runs on, in MIG mode.
    pub instance_id: Option<u32>,
}
