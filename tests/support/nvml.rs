//! Named NVML return codes and field IDs for fault injection, with the values of `nvml.h`.
//!
//! Each `FIELD_*` constant is the fake driver's call name for one `NVML_FI_DEV_*` field.

use super::NvmlFault;

pub const INVALID_ARGUMENT: NvmlFault = NvmlFault::Code(2);
pub const NOT_SUPPORTED: NvmlFault = NvmlFault::Code(3);
pub const NO_PERMISSION: NvmlFault = NvmlFault::Code(4);
pub const DRIVER_NOT_LOADED: NvmlFault = NvmlFault::Code(9);
pub const FUNCTION_NOT_FOUND: NvmlFault = NvmlFault::Code(13);
pub const GPU_IS_LOST: NvmlFault = NvmlFault::Code(15);
pub const RESET_REQUIRED: NvmlFault = NvmlFault::Code(16);
pub const DEPRECATED: NvmlFault = NvmlFault::Code(26);
pub const UNKNOWN_ERROR: NvmlFault = NvmlFault::Code(999);

pub const FIELD_ECC_SBE_VOLATILE: &str = "field 3";
pub const FIELD_ECC_DBE_VOLATILE: &str = "field 4";
pub const FIELD_ECC_SBE_AGGREGATE: &str = "field 5";
pub const FIELD_ECC_DBE_AGGREGATE: &str = "field 6";
pub const FIELD_RETIRED_SBE: &str = "field 29";
pub const FIELD_RETIRED_DBE: &str = "field 30";
pub const FIELD_RETIRED_PENDING: &str = "field 31";
pub const FIELD_NVLINK_CRC_FLIT_ERRORS: &str = "field 38";
pub const FIELD_NVLINK_REPLAY_ERRORS: &str = "field 52";
pub const FIELD_MEMORY_TEMPERATURE: &str = "field 82";
pub const FIELD_ENERGY: &str = "field 83";
pub const FIELD_PCIE_REPLAYS: &str = "field 94";
pub const FIELD_REMAPPED_CORRECTABLE: &str = "field 142";
pub const FIELD_REMAPPED_UNCORRECTABLE: &str = "field 143";
pub const FIELD_REMAP_PENDING: &str = "field 144";
pub const FIELD_REMAP_FAILURE: &str = "field 145";
pub const FIELD_PCIE_FATAL_ERRORS: &str = "field 180";
pub const FIELD_POWER_AVERAGE: &str = "field 185";
pub const FIELD_POWER_INSTANT: &str = "field 186";
pub const FIELD_POWER_CURRENT_LIMIT: &str = "field 190";
pub const FIELD_POWER_REQUESTED_LIMIT: &str = "field 192";
pub const FIELD_RECOVERY_ACTION: &str = "field 230";
pub const FIELD_HW_THERMAL_SLOWDOWN_TIME: &str = "field 270";
