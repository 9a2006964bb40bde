//! The state behind a session: the GPU's enforcer, and a driver handle that is reopened on demand.

use std::sync::{Arc, atomic::AtomicBool};

use gpuwarden_device::{Backend, Error, GpuIdentity, Result};
use gpuwarden_enforcer::Enforcer;

use crate::collector::{CallTarget, DeviceHandle, Watchdog};

pub(crate) struct GpuSessionState {
    pub(crate) identity: Arc<GpuIdentity>,
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) watchdog: Arc<Watchdog>,
    pub(crate) enforcer: Enforcer,
    /// The open driver handle. `None` before the first call, and after a failure.
    pub(crate) device: Option<DeviceHandle>,
    /// Set when the command stops waiting for the current call. See [`DeviceHandle::is_cancelled`].
    pub(crate) is_cancelled: Arc<AtomicBool>,
}

impl GpuSessionState {
    /// Runs `call` on the device, which may block indefinitely. After an error the driver is
    /// closed, so that the next call also works if the GPU has been reset or its driver reloaded.
    pub(crate) fn call_device<T>(
        &mut self,
        call: impl FnOnce(&mut DeviceHandle, &mut Enforcer) -> Result<T>,
    ) -> Result<T> {
        let mut device = match self.device.take() {
            Some(device) => device,
            None => {
                let mut device = self.open_device()?;
                device.is_cancelled = self.is_cancelled.clone();
                self.enforcer
                    .attach_device(device.identity.clone(), device.reader.limits().clone());
                device
            }
        };
        let value = call(&mut device, &mut self.enforcer)?;
        self.device = Some(device);
        Ok(value)
    }

    fn open_device(&self) -> Result<DeviceHandle> {
        let session = self.backend.open()?;
        let gpu_count = session.count_devices()?;
        let expected_slot = self.identity.index;
        let mut error =
            Error::Other("seen earlier in this boot, but the driver does not list it".into());
        // A reloaded driver may list the GPU at another index.
        let mut slots: Vec<_> = (0..gpu_count).collect();
        slots.sort_by_key(|slot| *slot != expected_slot);
        for slot in slots {
            let target = CallTarget::Slot(self.identity.vendor, slot);
            match DeviceHandle::open(&session, slot, &self.watchdog, target) {
                Ok(device) if device.identity.get_key() == self.identity.get_key() => {
                    return Ok(device);
                }
                // The GPU is probably still at `expected_slot`, so report that slot's error.
                Err(slot_error) if slot == expected_slot => error = slot_error,
                _ => {}
            }
        }
        Err(error)
    }
}
