//! The traits that a vendor backend implements. Any method may block indefinitely.

use std::{collections::HashMap, sync::Arc, time::Duration};

use crate::{
    ActivitySample, DeviceLimits, DeviceOccupancy, DeviceSettings, GpuIdentity, PciAddress,
    ReadingGroup, Readings, Vendor, WriteOperation,
    readings::{DeviceProperties, FastReadings, RecoveryAction},
};

/// A failed driver call.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The node has no driver or GPU from this vendor.
    #[error("{0}")]
    Absent(String),
    /// The GPU or driver does not implement the call.
    #[error("not supported by this GPU or driver")]
    Unsupported,
    /// The process lacks the privileges that the call requires.
    #[error("permission denied")]
    PermissionDenied,
    /// The GPU is no longer reachable on the PCI bus.
    #[error("the GPU has fallen off the bus")]
    Lost,
    /// The driver rejects calls until the GPU is reset.
    #[error("the GPU needs a reset")]
    ResetRequired,
    /// The GPU is healthy, but must be attached again because its cached properties are stale.
    #[error("the GPU properties have changed since it was attached")]
    PropertiesChanged,
    /// The session is invalid for every GPU. The driver must be reopened.
    #[error("{0}")]
    DriverUnavailable(String),
    /// Any other failure, with its message.
    #[error("{0}")]
    Other(String),
}

impl Error {
    /// Returns true if all further calls to the GPU will also fail.
    pub fn is_fatal(&self) -> bool {
        matches!(self, Self::Lost | Self::ResetRequired | Self::DriverUnavailable(_))
    }
}

/// The result of a driver call.
pub type Result<T> = std::result::Result<T, Error>;

/// An XID error event from the NVIDIA driver.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Xid {
    /// The XID number, as in NVIDIA's XID catalog.
    pub code: u64,
    /// The GPU instance, if the event was confined to one.
    pub instance_id: Option<u32>,
}

/// An asynchronous notification from the driver about one GPU.
#[derive(Clone, Copy, Debug)]
pub enum GpuEvent {
    /// The driver reported an XID error.
    Xid(Xid),
    /// The driver marked the GPU as unavailable.
    Unavailable,
    /// An event whose effect appears in the `ReadingGroup::Memory` readings.
    Other,
}

/// The events of one GPU.
pub trait EventSource: Send {
    /// Blocks until the next event. Returns `None` if `timeout` elapses first.
    fn wait_for_next_event(&mut self, timeout: Duration) -> Result<Option<GpuEvent>>;
}

/// A GPU enumerated from the PCI bus.
#[derive(Clone, Debug)]
pub struct BusDevice {
    /// The PCI address of the GPU.
    pub address: PciAddress,
    /// The PCI device ID.
    pub device_id: Option<String>,
    /// The kernel driver that the GPU is bound to.
    pub binding: DriverBinding,
}

/// The kernel driver binding of a PCI device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DriverBinding {
    /// Bound to the vendor's GPU driver.
    VendorDriver,
    /// Bound to no driver.
    Unbound,
    /// Bound to another driver, such as vfio-pci, or not visible in this container.
    Inaccessible,
}

/// A vendor's driver, not yet opened.
pub trait Backend: Send + Sync {
    /// Returns the vendor whose GPUs this backend supports.
    fn get_vendor(&self) -> Vendor;

    /// Opens a driver session. Returns `Error::Absent` if the node has nothing from this vendor.
    fn open(&self) -> Result<Arc<dyn DriverSession>>;

    /// Lists the vendor's GPUs on the PCI bus, without calling the driver.
    fn list_bus_devices(&self) -> Vec<BusDevice> {
        Vec::new()
    }
}

/// An open driver. It closes when it and all its readers and writers are dropped.
pub trait DriverSession: Send + Sync {
    /// Returns the number of GPUs that the driver enumerates.
    fn count_devices(&self) -> Result<u32>;

    /// Returns the identity of the GPU at `index` if it is suspended and attaching would resume it.
    fn identify_suspended_device(&self, _index: u32) -> Option<GpuIdentity> {
        None
    }

    /// Reads the identity and properties of the GPU at `index`, which must be less than the result
    /// of `count_devices`.
    fn open_reader(self: Arc<Self>, index: u32) -> Result<Box<dyn DeviceReader>>;

    /// Lists each call or file that reads a setting, with its raw result, for a bug report.
    fn describe_getters(&self, _gpu: &GpuIdentity) -> Result<Vec<(String, String)>> {
        Ok(Vec::new())
    }

    /// Opens write access to `gpu`.
    fn open_writer(self: Arc<Self>, gpu: &GpuIdentity) -> Result<Box<dyn DeviceWriter>>;
}

/// Read-only access to one GPU.
pub trait DeviceReader: Send {
    /// The identity that was read when the GPU was attached.
    fn identity(&self) -> &GpuIdentity;

    /// The supported ranges and controls of the GPU's settings.
    fn limits(&self) -> &DeviceLimits;

    /// Readings that do not change while the GPU is attached.
    fn properties(&self) -> &DeviceProperties;

    /// Reads the fast group into `output`, and returns the activity sample derived from it.
    fn read_fast_group(&mut self, output: &mut FastReadings) -> Result<ActivitySample>;

    /// Reads only the activity sample. A backend overrides this if it can be much faster than
    /// `read_fast_group`.
    fn read_activity(&mut self) -> Result<ActivitySample> {
        self.read_fast_group(&mut FastReadings::default())
    }

    /// Reads the current settings. If `with_range` is false, omits a clock range that is slow to
    /// read, unless it is the only source of that clock's setting. A failed call is an error, never
    /// a missing value.
    fn read_settings(&mut self, with_range: bool) -> Result<DeviceSettings>;

    /// Returns the groups that this GPU supports, excluding the properties, the fast group and the
    /// settings.
    fn get_slow_groups(&self) -> &'static [ReadingGroup];

    /// Returns the time until the first `ReadingGroup::Profiling` result is available.
    fn get_remaining_warmup(&self) -> Duration {
        Duration::ZERO
    }

    /// Reads `group` into its field of `output`. `group` must be listed by `get_slow_groups`, and
    /// must not be `ReadingGroup::Workloads`.
    fn read_group(&mut self, group: ReadingGroup, output: &mut Readings) -> Result<()>;

    /// Resets the counters that this reader accumulates to zero. Driver counters are unaffected.
    fn restart_counters(&mut self) {}

    /// Reads `ReadingGroup::Workloads`.
    fn read_occupancy(&mut self, output: &mut Readings) -> Result<DeviceOccupancy>;

    /// Reads the SM utilization by PID since the last call. An omitted process was idle. This call
    /// has high latency.
    fn read_process_utilization(&mut self) -> Option<HashMap<u32, f64>> {
        None
    }

    /// Takes the GPU's event source. Returns `None` if it has none, and on every later call.
    fn take_events(&mut self) -> Option<Box<dyn EventSource>> {
        None
    }

    /// Reads the recovery action that the driver recommends for an unresponsive GPU.
    fn read_recovery_action(&mut self) -> Option<RecoveryAction> {
        None
    }

    /// Returns the number of failed driver calls, and resets it to zero.
    fn take_error_count(&mut self) -> u64 {
        0
    }
}

/// Write access to one GPU.
pub trait DeviceWriter: Send {
    /// Verifies that the device is still the GPU that this writer was opened for, then applies
    /// `write`.
    fn apply_write(&mut self, write: &WriteOperation) -> Result<()>;
}
