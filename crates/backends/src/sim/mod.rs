//! Simulated GPUs. The same model implements `DemoBackend` and the mock NVML library in
//! `crates/fake-nvml`.

mod card;
pub mod demo;
mod model;
mod reader;

use std::sync::Arc;

pub use card::{CardProfile, ClockTable};
use gpuwarden_device::{
    Backend, DeviceReader, DeviceWriter, DriverSession, Error, GpuIdentity, Result, Vendor,
};
pub use model::{ApplicationClockSupport, Quirks, SimGpu, SimLoad, SimMigDevice, SimProcess};
use parking_lot::Mutex;
pub(crate) use reader::SimDevice;

/// The backend for `--demo`.
#[derive(Clone)]
pub struct DemoBackend(Vec<Arc<Mutex<SimGpu>>>);

impl DemoBackend {
    /// Creates `gpu_count` simulated GPUs, each with the scenario for its index.
    pub fn new(gpu_count: u32) -> Self {
        Self((0..gpu_count).map(|index| Arc::new(Mutex::new(demo::build_gpu(index)))).collect())
    }

    fn create_device(&self, index: u32) -> Result<SimDevice> {
        Ok(SimDevice::new(self.0.get(index as usize).ok_or(Error::Lost)?.clone(), index))
    }
}

impl Backend for DemoBackend {
    fn get_vendor(&self) -> Vendor {
        Vendor::Nvidia
    }

    fn open(&self) -> Result<Arc<dyn DriverSession>> {
        Ok(Arc::new(self.clone()))
    }
}

impl DriverSession for DemoBackend {
    fn count_devices(&self) -> Result<u32> {
        Ok(self.0.len() as u32)
    }

    fn open_reader(self: Arc<Self>, index: u32) -> Result<Box<dyn DeviceReader>> {
        Ok(Box::new(self.create_device(index)?.with_scenario(demo::advance_scenario)))
    }

    fn open_writer(self: Arc<Self>, gpu: &GpuIdentity) -> Result<Box<dyn DeviceWriter>> {
        Ok(Box::new(self.create_device(gpu.index)?))
    }
}
