//! Adds placeholders for missing GPUs: those on the PCI bus that their driver does not enumerate,
//! and those that `health.expect_gpus` requires.

use std::sync::Arc;

use gpuwarden_device::{BusDevice, DriverBinding, GpuIdentity, MigDevice, PciAddress, Vendor};
use serde::{Deserialize, Serialize};

use super::{Availability, BackendState, DeviceTable};
use crate::{
    health::{Fault, FaultTable, Severity},
    time::get_unix_time,
};

/// The GPUs that one vendor's open driver enumerates, and that vendor's devices on the PCI bus.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct DeviceInventory {
    pub(crate) enumerated_count: u32,
    /// The highest count of any session, minus the GPUs that have since been passed through to VMs.
    pub(crate) max_enumerated_count: u32,
    #[serde(skip)]
    pub(crate) bus_devices: Vec<BusDevice>,
}

fn is_placeholder(availability: &Availability) -> bool {
    matches!(availability, Availability::Down(_, Some(Fault::Missing)))
}

/// The placeholder for a GPU that has not been identified.
fn build_slot_identity(vendor: Vendor, index: u32) -> GpuIdentity {
    GpuIdentity { vendor, index, ..GpuIdentity::default() }
}

impl DeviceTable {
    /// The GPU that is listed as down at this index, or else a placeholder.
    pub(crate) fn identify_slot(&self, vendor: Vendor, index: u32) -> Arc<GpuIdentity> {
        let mut down_gpus = self.gpus.values().filter(|gpu| gpu.availability != Availability::Up);
        down_gpus
            .find(|gpu| (gpu.identity.vendor, gpu.identity.index) == (vendor, index))
            .map_or_else(
                || Arc::new(build_slot_identity(vendor, index)),
                |gpu| gpu.identity.clone(),
            )
    }

    /// Adds a GPU that has a journal from this boot, unless it is already in the table.
    pub(crate) fn add_journaled_gpu(&mut self, gpu: &Arc<GpuIdentity>) {
        let key = gpu.get_key().into();
        if !self.gpus.contains_key(&key) {
            let placeholder =
                self.gpus.remove(build_slot_identity(gpu.vendor, gpu.index).get_key().as_str());
            self.get_or_insert_gpu(&key, gpu).availability = placeholder
                .map_or(Availability::NotEnumerated, |placeholder| {
                    placeholder.availability.clone()
                });
        }
    }

    /// Each GPU with its MIG devices, in order of key.
    pub(crate) fn list_allocatable_gpus(&self) -> Vec<(&GpuIdentity, &[MigDevice])> {
        self.gpus.values().map(|gpu| (&*gpu.identity, &gpu.mig_devices[..])).collect()
    }

    /// Whether every GPU that the driver enumerates has a known UUID or PCI address.
    pub(crate) fn are_all_gpus_identified(&self, vendor: Vendor) -> bool {
        let identified_gpus = self.gpus.values().filter(|gpu| {
            let has_identifier = gpu.identity.pci_bus_id.is_some() || gpu.identity.has_uuid();
            gpu.identity.vendor == vendor
                && has_identifier
                && gpu.availability != Availability::NotEnumerated
                && !is_placeholder(&gpu.availability)
        });
        self.inventories
            .get(&vendor)
            .is_some_and(|inventory| identified_gpus.count() >= inventory.enumerated_count as usize)
    }

    pub(crate) fn has_down_gpu(&self) -> bool {
        self.gpus.values().any(|gpu| gpu.is_down())
    }

    /// Removes the placeholders of `gpu`. Call after it is identified, and before it is inserted
    /// under its key.
    pub(crate) fn remove_placeholders(&mut self, gpu: &GpuIdentity) {
        let key = gpu.get_key();
        let placeholder_key = build_slot_identity(gpu.vendor, gpu.index).get_key();
        let gpu_count = self.count_gpus(gpu.vendor);
        // If the driver enumerates fewer GPUs than before, a known GPU may have moved to the slot
        // of a lost GPU, whose only entry is the slot's placeholder.
        let may_have_moved = self.gpus.contains_key(key.as_str())
            && self.inventories.get(&gpu.vendor).is_some_and(|inventory| {
                inventory.enumerated_count < inventory.max_enumerated_count
                    && gpu_count <= inventory.max_enumerated_count as usize
            });
        if key != placeholder_key && !may_have_moved {
            self.gpus.remove(placeholder_key.as_str());
        }
        // The GPU may have a placeholder under its PCI location, from when it was missing.
        if key != gpu.get_location() {
            self.gpus.remove(gpu.get_location().as_str());
        }
    }

    pub(super) fn update_missing_gpus(&mut self, faults: &mut FaultTable) {
        self.gpus.retain(|_, gpu| !is_placeholder(&gpu.availability));
        self.add_failed_gpus(faults);
        for (vendor, inventory) in self.inventories.clone() {
            if self.backends.get(&vendor) == Some(&BackendState::Up)
                && self.are_all_gpus_identified(vendor)
            {
                self.add_unenumerated_gpus(vendor, &inventory);
            }
        }
        let is_up_or_absent =
            |state: &BackendState| matches!(state, BackendState::Up | BackendState::Absent(_));
        if self.backends.values().all(is_up_or_absent) {
            let vendor =
                self.gpus.values().next().map(|gpu| gpu.identity.vendor).unwrap_or_default();
            for _ in self.gpus.len()..self.expected_gpu_count {
                self.add_placeholder(
                    GpuIdentity { vendor, ..GpuIdentity::default() },
                    "health.expect_gpus requires this GPU",
                );
            }
        }
        for gpu in self.gpus.values().filter(|gpu| is_placeholder(&gpu.availability)) {
            let fault_state =
                faults.get_fault_state_mut(&gpu.identity.get_location(), gpu.identity.vendor);
            fault_state.stored.down_since_unix_seconds.get_or_insert_with(get_unix_time);
        }
    }

    /// Adds placeholders for failed GPUs that have left the bus, or whose driver is down.
    fn add_failed_gpus(&mut self, fault_table: &FaultTable) {
        for (location, fault_state) in &fault_table.fault_states {
            let vendor = fault_state.stored.vendor;
            let mut faults = fault_state.stored.faults.keys();
            let Some(address) = PciAddress::from_location(location) else { continue };
            let is_listed = self.gpus.values().any(|gpu| gpu.identity.pci_bus_id == Some(address));
            // `add_unenumerated_gpus` classifies the devices on the bus by their driver binding.
            let inventory = self.inventories.get(&vendor);
            let is_on_bus = inventory.is_some_and(|inventory| {
                inventory.bus_devices.iter().any(|device| device.address == address)
            });
            let is_inventory_final = self.are_all_gpus_identified(vendor)
                || matches!(self.backends.get(&vendor), Some(BackendState::Down(_)));
            if is_inventory_final
                && !is_listed
                && !is_on_bus
                && faults.any(|fault| fault.get_declaration().severity == Severity::Failed)
            {
                self.add_placeholder(
                    GpuIdentity { vendor, pci_bus_id: Some(address), ..GpuIdentity::default() },
                    "the GPU has failed",
                );
            }
        }
    }

    fn add_unenumerated_gpus(&mut self, vendor: Vendor, inventory: &DeviceInventory) {
        let bus_devices = &inventory.bus_devices;
        // A GPU that is still enumerated has a worker, which would insert it again.
        let gpu_count = self.count_gpus(vendor);
        let has_unenumerated_gpu = gpu_count > inventory.enumerated_count as usize;
        // Stop monitoring a GPU that has been passed through to a VM since its last read.
        self.gpus.retain(|_, gpu| {
            let is_passed_through = |device: &BusDevice| {
                device.binding == DriverBinding::Inaccessible
                    && Some(device.address) == gpu.identity.pci_bus_id
            };
            !(has_unenumerated_gpu && gpu.is_down() && bus_devices.iter().any(is_passed_through))
        });
        let passed_through_count = (gpu_count - self.count_gpus(vendor)) as u32;
        if let Some(inventory) = self.inventories.get_mut(&vendor) {
            inventory.max_enumerated_count = inventory
                .max_enumerated_count
                .saturating_sub(passed_through_count)
                .max(inventory.enumerated_count);
        }
        let is_known = |device: &&BusDevice| {
            self.gpus.values().any(|gpu| gpu.identity.pci_bus_id == Some(device.address))
        };
        let (known_devices, unknown_devices): (Vec<_>, Vec<_>) =
            bus_devices.iter().partition(is_known);
        for device in unknown_devices {
            // An unbound device of a different model may be unsupported by the driver, so it is
            // ignored.
            let is_known_model =
                known_devices.iter().any(|other| other.device_id == device.device_id);
            if device.binding == DriverBinding::VendorDriver
                || (device.binding == DriverBinding::Unbound && is_known_model)
            {
                let identity = GpuIdentity {
                    vendor,
                    pci_bus_id: Some(device.address),
                    ..GpuIdentity::default()
                };
                self.add_placeholder(identity, "the GPU is on the PCI bus");
            }
        }
    }

    fn add_placeholder(&mut self, identity: GpuIdentity, expectation: &str) {
        let peers = self.gpus.values().filter(|gpu| gpu.identity.vendor == identity.vendor);
        let index = peers.map(|gpu| gpu.identity.index + 1).max().unwrap_or(0);
        let identity = Arc::new(GpuIdentity { index, ..identity });
        let reason = format!("{expectation}, but the driver does not list it");
        self.get_or_insert_gpu(&identity.get_key().into(), &identity).availability =
            Availability::Down(reason, Some(Fault::Missing));
    }
}
