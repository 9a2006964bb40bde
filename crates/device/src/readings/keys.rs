//! The enums that index readings. A variant's name in snake case is its public label value.

use serde::{Deserialize, Serialize};

macro_rules! keys {
    ($($(#[$documentation:meta])* $name:ident { $($variant:ident),* $(,)? })*) => {$(
        $(#[$documentation])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[derive(enum_map::Enum, strum::IntoStaticStr, strum::VariantArray)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        pub enum $name { $(#[doc = concat!("`", stringify!($variant), "`.")] $variant),* }
    )*};
}

keys! {
    /// A set of values that are read, timed and replaced together. A poll reads the groups in this
    /// order.
    ReadingGroup {
        Properties, Activity, Clocks, Modes, Energy, Traffic, Fans, Workloads, Memory, Throttling,
        Pcie, Nvlink, Profiling, PeakPower,
    }
    /// A clock of the GPU.
    ClockDomain { Sm, Graphics, Memory, Video }
    /// A reason for which the driver counts throttled time.
    ThrottleCounter {
        SwPowerCap, SyncBoost, BoardLimit, LowUtilization, Reliability, SwThermal, Thermal,
        HwThermal, HwPowerBrake,
    }
    /// A reference clock. The driver counts the time spent below it.
    ReferenceClock { Application, Base }
    /// A fixed-function engine.
    Engine { Encoder, Decoder, Jpeg, Ofa, Video }
    /// A temperature sensor.
    Sensor { Gpu, Hotspot, Memory }
    /// A temperature limit.
    TemperatureThreshold { MaxOperating, Slowdown, Shutdown }
    /// A counter of PCIe errors.
    PcieError { Replay, Recovery, NonFatal, Fatal, Correctable }
    /// A counter of NVLink errors.
    NvlinkError { FailedRecovery, Crc, Replay, Recovery, Receive, LinkIntegrity, Symbol }
    /// A fault that the NVLink fabric reports for one GPU.
    FabricProblem {
        DegradedBandwidth, RouteRecovering, RouteUnhealthy, AccessTimeout, Misconfigured,
    }
    /// The severity of a memory error.
    EccSeverity { Correctable, Uncorrectable }
    /// The spare row availability of a memory bank.
    SpareRows { Max, High, Partial, Low, None }
    /// A hardware unit that a GPU reset can repair.
    RepairUnit { Channel, Tpc }
    /// The state of a bad memory page on an AMD GPU.
    BadPageState { Retired, Pending, Failed }
    /// A RAS event on an AMD GPU.
    RasEvent { FatalError, PoisonCreation, PoisonConsumption }
    /// The recovery action that the driver recommends. The variants are in the order of NVML's
    /// codes.
    RecoveryAction {
        None, GpuReset, NodeReboot, DrainP2p, DrainAndReset, RecoverImexDomain, BusReset,
        SystemReboot, Unknown,
    }
    /// The direction of traffic, relative to the GPU.
    Direction { Tx, Rx }
    /// A unit or pipe that has a profiling counter. `Graphics` is active whenever a kernel runs.
    Unit {
        Graphics, Sm, Integer, Tensor, TensorDfma, TensorHmma, TensorImma, Dram, Fp64, Fp32, Fp16,
    }
}
