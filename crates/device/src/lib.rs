//! The vendor-neutral GPU types and the traits that a backend implements.
//!
//! This crate must not depend on any other gpuwarden crate or on a vendor library. Read `driver.rs`
//! first, then [`readings`] and `settings.rs`. `catalog.rs` declares every metric.
#![deny(unreachable_pub, unnameable_types)]

mod allocation;
mod backoff;
mod catalog;
mod driver;
mod identity;
mod occupancy;
pub mod readings;
mod sample;
mod sentinel;
mod settings;
mod throttle_reasons;

pub use allocation::WorkloadOwner;
pub use backoff::ExponentialBackoff;
pub use catalog::{Metric, MetricDeclaration, MetricKind, MetricScope};
pub use driver::{
    Backend, BusDevice, DeviceReader, DeviceWriter, DriverBinding, DriverSession, Error,
    EventSource, GpuEvent, Result, Xid,
};
pub use identity::{GpuId, GpuIdentity, PciAddress, Vendor};
pub use occupancy::{DeviceOccupancy, GpuProcess, MigDevice};
pub use readings::{ReadingGroup, Readings};
pub(crate) use sample::Label;
pub use sample::{Sample, Samples};
pub use sentinel::{filter_16_bit_sentinel, filter_sentinel};
pub use settings::{
    ActivitySample, BoostMode, ClockRange, ControlKind, DeviceLimits, DeviceSettings, PerSetting,
    SettingKind, SettingValues, WriteOperation,
};
pub use throttle_reasons::ClockEventReasons;
