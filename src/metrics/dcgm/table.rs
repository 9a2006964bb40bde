//! The mapping table: one row for each numeric field of DCGM, under its established name.

use gpuwarden_device::{Metric, MetricKind};

use super::{conversion::*, entity::DcgmEntity};

pub(super) const XID_FIELD_NAME: &str = "DCGM_FI_DEV_XID_ERRORS";

#[derive(Clone, Copy)]
pub(crate) struct MetricMapping {
    pub(crate) name: &'static str,
    pub(crate) kind: MetricKind,
    pub(super) metric: Metric,
    label: Option<&'static str>,
    pub(super) conversion: Conversion,
    pub(crate) unit: &'static str,
}

impl MetricMapping {
    pub(super) fn compute_value(&self, entity: &DcgmEntity) -> Option<f64> {
        let value = match self.conversion.compute {
            Some(compute) => compute(entity),
            None => entity.get_value(self.metric, self.label),
        };
        Some(self.conversion.scale.convert_value(value?))
    }

    pub(crate) fn format_source_selector(&self) -> String {
        let declaration = self.metric.get_declaration();
        match self.label.zip(declaration.labels.last()) {
            Some((value, name)) => format!("{}{{{name}=\"{value}\"}}", declaration.name),
            None => declaration.name.into(),
        }
    }
}

macro_rules! table {
    ($($name:literal $kind:ident $metric:ident [$($label:literal)?] $convert:ident $unit:literal;)*) => {
        &[$(MetricMapping {
            name: concat!("DCGM_FI_", $name),
            kind: MetricKind::$kind,
            metric: Metric::$metric,
            label: table!(@label $($label)?),
            conversion: $convert,
            unit: $unit,
        },)*]
    };
    (@label) => { None };
    (@label $label:literal) => { Some($label) };
}

/// The fields that `compat = ["dcgm"]` serves.
pub(crate) const COMPAT_TABLE: &[MetricMapping] = table! {
    "DEV_SM_CLOCK" Gauge ClockCurrent ["sm"] MHZ "MHz";
    "DEV_MEM_CLOCK" Gauge ClockCurrent ["memory"] MHZ "MHz";
    "DEV_MEMORY_TEMP" Gauge Temperature ["memory"] IDENTITY "Celsius";
    "DEV_GPU_TEMP" Gauge Temperature ["gpu"] IDENTITY "Celsius";
    "DEV_POWER_USAGE" Gauge Power [] IDENTITY "watts";
    "DEV_TOTAL_ENERGY_CONSUMPTION" Counter Energy [] MILLI "millijoules";
    "DEV_PCIE_REPLAY_COUNTER" Counter PcieErrors ["replay"] IDENTITY "count";
    "DEV_GPU_UTIL" Gauge Utilization [] PERCENT "percent";
    "DEV_MEM_COPY_UTIL" Gauge MemoryUtilization [] PERCENT "percent";
    "DEV_ENC_UTIL" Gauge EngineUtilization ["encoder"] PERCENT "percent";
    "DEV_DEC_UTIL" Gauge EngineUtilization ["decoder"] PERCENT "percent";
    "DEV_XID_ERRORS" Gauge XidLast [] LATEST_XID "the latest XID code";
    "DEV_FB_FREE" Gauge MemoryFree [] MIB "MiB";
    "DEV_FB_USED" Gauge MemoryUsed [] MIB "MiB";
    "DEV_FB_RESERVED" Gauge MemoryReserved [] MIB "MiB";
    "DEV_NVLINK_BANDWIDTH_TOTAL" Gauge NvlinkDataRate [] TX_RX_SUM "thousands of KiB per second, TX plus RX";
    "DEV_VGPU_LICENSE_STATUS" Gauge VgpuLicensed [] VGPU_LICENSE_STATUS "1 if licensed; 0 if not, or if the GPU is not a vGPU";
    "DEV_UNCORRECTABLE_REMAPPED_ROWS" Counter RemappedRows ["uncorrectable"] IDENTITY "rows";
    "DEV_CORRECTABLE_REMAPPED_ROWS" Counter RemappedRows ["correctable"] IDENTITY "rows";
    "DEV_ROW_REMAP_FAILURE" Gauge RemapFailed [] IDENTITY "0 or 1";
    "PROF_GR_ENGINE_ACTIVE" Gauge Activity ["graphics"] GRAPHICS_ACTIVITY "ratio; before Hopper, the busy time, which is an approximation";
    "PROF_PIPE_TENSOR_ACTIVE" Gauge Activity ["tensor"] IDENTITY "ratio";
    "PROF_DRAM_ACTIVE" Gauge Activity ["dram"] IDENTITY "ratio";
    "PROF_PCIE_TX_BYTES" Gauge PcieThroughput ["tx"] IDENTITY "bytes per second";
    "PROF_PCIE_RX_BYTES" Gauge PcieThroughput ["rx"] IDENTITY "bytes per second";

    "DEV_POWER_VIOLATION" Counter ClockEventSeconds ["sw_power_cap"] NANO "nanoseconds";
    "DEV_THERMAL_VIOLATION" Counter ClockEventSeconds ["thermal"] NANO "nanoseconds";
    "DEV_SYNC_BOOST_VIOLATION" Counter ClockEventSeconds ["sync_boost"] NANO "nanoseconds";
    "DEV_BOARD_LIMIT_VIOLATION" Counter ClockEventSeconds ["board_limit"] NANO "nanoseconds";
    "DEV_LOW_UTIL_VIOLATION" Counter ClockEventSeconds ["low_utilization"] NANO "nanoseconds";
    "DEV_RELIABILITY_VIOLATION" Counter ClockEventSeconds ["reliability"] NANO "nanoseconds";
    "DEV_TOTAL_APP_CLOCKS_VIOLATION" Counter ClockBelowSeconds ["application"] NANO "nanoseconds";
    "DEV_TOTAL_BASE_CLOCKS_VIOLATION" Counter ClockBelowSeconds ["base"] NANO "nanoseconds";
    "DEV_CLOCKS_EVENT_REASON_SW_POWER_CAP_NS" Counter ClockEventSeconds ["sw_power_cap"] NANO "nanoseconds";
    "DEV_CLOCKS_EVENT_REASON_SYNC_BOOST_NS" Counter ClockEventSeconds ["sync_boost"] NANO "nanoseconds";
    "DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN_NS" Counter ClockEventSeconds ["sw_thermal"] NANO "nanoseconds";
    "DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN_NS" Counter ClockEventSeconds ["hw_thermal"] NANO "nanoseconds";
    "DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN_NS" Counter ClockEventSeconds ["hw_power_brake"] NANO "nanoseconds";
    "DEV_ECC_SBE_VOL_TOTAL" Counter EccErrors ["correctable"] IDENTITY "count";
    "DEV_ECC_DBE_VOL_TOTAL" Counter EccErrors ["uncorrectable"] IDENTITY "count";
    "DEV_ECC_SBE_AGG_TOTAL" Counter EccLifetimeErrors ["correctable"] IDENTITY "count";
    "DEV_ECC_DBE_AGG_TOTAL" Counter EccLifetimeErrors ["uncorrectable"] IDENTITY "count";
    "DEV_RETIRED_SBE" Counter RetiredPages ["correctable"] IDENTITY "pages";
    "DEV_RETIRED_DBE" Counter RetiredPages ["uncorrectable"] IDENTITY "pages";
    "DEV_RETIRED_PENDING" Counter RetirePending [] IDENTITY "0 or 1";
    "DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL" Counter NvlinkErrors ["crc"] IDENTITY "count";
    "DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL" Counter NvlinkErrors ["replay"] IDENTITY "count";
    "DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL" Counter NvlinkErrors ["recovery"] IDENTITY "count";
    "DEV_VIDEO_CLOCK" Gauge ClockCurrent ["video"] MHZ "MHz";
    "DEV_MAX_SM_CLOCK" Gauge ClockMax ["sm"] MHZ "MHz";
    "DEV_MAX_MEM_CLOCK" Gauge ClockMax ["memory"] MHZ "MHz";
    "DEV_MAX_VIDEO_CLOCK" Gauge ClockMax ["video"] MHZ "MHz";
    "DEV_APP_SM_CLOCK" Gauge ClockApplied ["sm"] APPLICATION_SM "MHz, while the source is application";
    "DEV_APP_MEM_CLOCK" Gauge ClockApplied ["memory"] APPLICATION_MEMORY "MHz, while the source is application";
    "DEV_CLOCKS_EVENT_REASONS" Gauge ClockEventActive [] CLOCK_EVENT_MASK "bit mask";
    "DEV_CLOCK_THROTTLE_REASONS" Gauge ClockEventActive [] CLOCK_EVENT_MASK "bit mask";
    "DEV_POWER_MGMT_LIMIT" Gauge PowerLimitApplied [] FLOOR "watts";
    "DEV_POWER_MGMT_LIMIT_MIN" Gauge PowerLimitMin [] FLOOR "watts";
    "DEV_POWER_MGMT_LIMIT_MAX" Gauge PowerLimitMax [] FLOOR "watts";
    "DEV_POWER_MGMT_LIMIT_DEF" Gauge PowerLimitDefault [] FLOOR "watts";
    "DEV_ENFORCED_POWER_LIMIT" Gauge PowerLimit [] FLOOR "watts";
    "DEV_POWER_USAGE_INSTANT" Gauge PowerInstant [] IDENTITY "watts";
    "DEV_FB_TOTAL" Gauge MemoryTotal [] MIB "MiB";
    "DEV_FB_USED_PERCENT" Gauge MemoryUsed [] USED_RATIO "ratio of unreserved memory";
    "DEV_PSTATE" Gauge PerformanceState [] IDENTITY "P-state";
    "DEV_FAN_SPEED" Gauge FanSpeed ["0"] PERCENT "percent";
    "DEV_PCIE_LINK_GEN" Gauge PcieGeneration [] IDENTITY "generation";
    "DEV_PCIE_LINK_WIDTH" Gauge PcieWidth [] IDENTITY "lanes";
    "PROF_SM_ACTIVE" Gauge Activity ["sm"] IDENTITY "ratio";
    "PROF_SM_OCCUPANCY" Gauge SmOccupancy [] IDENTITY "ratio";
    "PROF_PIPE_FP64_ACTIVE" Gauge Activity ["fp64"] IDENTITY "ratio";
    "PROF_PIPE_FP32_ACTIVE" Gauge Activity ["fp32"] IDENTITY "ratio";
    "PROF_PIPE_FP16_ACTIVE" Gauge Activity ["fp16"] IDENTITY "ratio";
    "PROF_NVLINK_TX_BYTES" Gauge NvlinkThroughput ["tx"] IDENTITY "bytes per second";
    "PROF_NVLINK_RX_BYTES" Gauge NvlinkThroughput ["rx"] IDENTITY "bytes per second";
    "DEV_ROW_REMAP_PENDING" Gauge RemapPending [] IDENTITY "0 or 1";
    "DEV_GPU_MAX_OP_TEMP" Gauge TemperatureThreshold ["max_operating"] MAX_GPU_TEMPERATURE "Celsius, of the gpu sensor";
    "DEV_MEM_MAX_OP_TEMP" Gauge TemperatureThreshold ["max_operating"] MAX_MEMORY_TEMPERATURE "Celsius, of the memory sensor";
    "DEV_SLOWDOWN_TEMP" Gauge TemperatureThreshold ["slowdown"] IDENTITY "Celsius";
    "DEV_SHUTDOWN_TEMP" Gauge TemperatureThreshold ["shutdown"] IDENTITY "Celsius";
    "DEV_PCIE_MAX_LINK_GEN" Gauge PcieMaxGeneration [] IDENTITY "generation";
    "DEV_PCIE_MAX_LINK_WIDTH" Gauge PcieMaxWidth [] IDENTITY "lanes";
    "DEV_BAR1_USED" Gauge Bar1Used [] MIB "MiB";
    "PROF_PIPE_INT_ACTIVE" Gauge Activity ["integer"] IDENTITY "ratio";
};

/// The fields that only a counters file selects.
pub(crate) const OPTIONAL_TABLE: &[MetricMapping] = table! {
    "DEV_BAR1_TOTAL" Gauge Bar1Total [] MIB "MiB";
    "DEV_BAR1_FREE" Gauge Bar1Used [] BAR1_FREE "MiB that are not used";
    "DEV_GPU_TEMP_LIMIT" Gauge TemperatureMargin [] IDENTITY "Celsius";
    "DEV_MODULE_POWER_UTIL_CURRENT" Gauge ModulePower [] IDENTITY "watts";
    "DEV_PCIE_COUNT_CORRECTABLE_ERRORS" Counter PcieErrors ["correctable"] IDENTITY "count";
    "DEV_BANKS_REMAP_ROWS_AVAIL_MAX" Gauge RemapBanks ["max"] IDENTITY "banks";
    "DEV_BANKS_REMAP_ROWS_AVAIL_HIGH" Gauge RemapBanks ["high"] IDENTITY "banks";
    "DEV_BANKS_REMAP_ROWS_AVAIL_PARTIAL" Gauge RemapBanks ["partial"] IDENTITY "banks";
    "DEV_BANKS_REMAP_ROWS_AVAIL_LOW" Gauge RemapBanks ["low"] IDENTITY "banks";
    "DEV_BANKS_REMAP_ROWS_AVAIL_NONE" Gauge RemapBanks ["none"] IDENTITY "banks";
    "DEV_ECC_SBE_VOL_DEV" Counter EccLocationErrors ["dram"] CORRECTABLE_DRAM "correctable errors";
    "DEV_ECC_DBE_VOL_DEV" Counter EccLocationErrors ["dram"] UNCORRECTABLE_DRAM "uncorrectable errors";
    "DEV_ECC_SBE_VOL_SRM" Counter EccLocationErrors ["sram"] CORRECTABLE_SRAM "correctable errors";
    "DEV_ECC_DBE_VOL_SRM" Counter EccLocationErrors ["sram"] UNCORRECTABLE_SRAM "uncorrectable errors";
    "DEV_THRESHOLD_SRM" Gauge FaultInfo [] SRAM_THRESHOLD "1 if the SRAM errors exceed their threshold";
    "DEV_MEMORY_UNREPAIRABLE_FLAG" Gauge FaultInfo [] UNREPAIRABLE "1 if memory cannot be repaired";
    "DEV_GET_GPU_RECOVERY_ACTION" Gauge RecoveryAction [] RECOVERY_ACTION "NVML's code";
    "DEV_NVLINK_COUNT_RX_ERRORS" Counter NvlinkErrors ["receive"] IDENTITY "count";
    "DEV_NVLINK_COUNT_RX_SYMBOL_ERRORS" Counter NvlinkErrors ["symbol"] IDENTITY "count";
    "DEV_NVLINK_COUNT_LOCAL_LINK_INTEGRITY_ERRORS" Counter NvlinkErrors ["link_integrity"] IDENTITY "count";
    "DEV_NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS" Counter NvlinkErrors ["failed_recovery"] IDENTITY "count";
    "DEV_NVLINK_TX_BANDWIDTH_TOTAL" Gauge NvlinkDataRate ["tx"] KILO_KIB "thousands of KiB per second";
    "DEV_NVLINK_RX_BANDWIDTH_TOTAL" Gauge NvlinkDataRate ["rx"] KILO_KIB "thousands of KiB per second";
    "PROF_PIPE_TENSOR_HMMA_ACTIVE" Gauge Activity ["tensor_hmma"] IDENTITY "ratio";
    "PROF_PIPE_TENSOR_IMMA_ACTIVE" Gauge Activity ["tensor_imma"] IDENTITY "ratio";
    "PROF_PIPE_TENSOR_DFMA_ACTIVE" Gauge Activity ["tensor_dfma"] IDENTITY "ratio";
    "DEV_COUNT" Gauge Info [] GPU_COUNT "the NVIDIA GPUs on the node";
    "DEV_NVML_INDEX" Gauge Info [] GPU_INDEX "index";
    "DEV_MINOR_NUMBER" Gauge Info [] MINOR_NUMBER "minor number";
    "CUDA_DRIVER_VERSION" Gauge Info [] CUDA_VERSION "1000 times the major version plus 10 times the minor one";
    "DEV_PERSISTENCE_MODE" Gauge ModeInfo [] PERSISTENCE_MODE "0 or 1";
    "DEV_MIG_MODE" Gauge ModeInfo [] MIG_MODE "0 or 1";
    "DEV_ECC_CURRENT" Gauge ModeInfo [] ECC_MODE "0 or 1";
    "DEV_COMPUTE_MODE" Gauge ModeInfo [] COMPUTE_MODE "NVML's code";
};
