//! NVML's field values, which are read by ID, several in one call.

use enum_map::Enum;
use gpuwarden_device::{
    filter_16_bit_sentinel, filter_sentinel,
    readings::{Reading, ReadingMap},
};
use nvml_wrapper_sys::bindings::field_id::*;

use super::calls::{CallSite, DriverVersion, NvmlCaller};

const FIRST_THROTTLE_ID_SINCE_575: u32 = 251;
const FIRST_THROTTLE_ID_SINCE_580_82: u32 = 269;

/// Maps an `nvml-wrapper-sys` field `id` to its ID in `driver_version`, or to `None` if that driver
/// lacks the field.
///
/// The three throttled-time counters were added in 575 and renumbered in 580.82. On other drivers
/// both ID ranges denote power smoothing fields, or are undefined.
fn get_native_field_id(id: u32, driver_version: DriverVersion) -> Option<u32> {
    let throttled_time_ids = NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN
        ..=NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN;
    if !throttled_time_ids.contains(&id) {
        Some(id)
    } else if driver_version >= (580, 82) {
        Some(id - throttled_time_ids.start() + FIRST_THROTTLE_ID_SINCE_580_82)
    } else if driver_version >= (575, 0) {
        Some(id - throttled_time_ids.start() + FIRST_THROTTLE_ID_SINCE_575)
    } else {
        None
    }
}

/// Returns `None` for a sentinel, which depends on the field's width.
fn filter_field_sentinel(id: u32, raw: u64) -> Reading {
    // A sensor, a state or a flag. An uncorrectable error count of 65,535 is also a sentinel.
    let is_16_bit = matches!(
        id,
        NVML_FI_DEV_MEMORY_TEMP
            | NVML_FI_DEV_ECC_DBE_VOL_TOTAL
            | NVML_FI_DEV_ECC_DBE_AGG_TOTAL
            | NVML_FI_DEV_RETIRED_SBE
            | NVML_FI_DEV_RETIRED_DBE
            | NVML_FI_DEV_RETIRED_PENDING
            | NVML_FI_DEV_REMAPPED_COR
            ..=NVML_FI_DEV_REMAPPED_FAILURE
                | NVML_FI_DEV_NVLINK_LINK_COUNT
                | NVML_FI_DEV_NVLINK_GET_STATE
                | NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
    );
    let value = if is_16_bit { filter_16_bit_sentinel(raw) } else { filter_sentinel(raw) };
    value.map(|value| value as f64)
}

impl NvmlCaller {
    /// Reads fields by ID and scope in one call, skipping those known to be unsupported.
    pub(crate) fn read_fields(
        &mut self,
        field_keys: impl IntoIterator<Item = (u32, u32)>,
    ) -> Vec<Option<f64>> {
        let resolve_key = |(id, scope)| {
            let id = get_native_field_id(id, self.driver_version)?;
            self.should_call(CallSite::Field(id, scope)).then_some((id, scope))
        };
        let native_keys: Vec<Option<(u32, u32)>> =
            field_keys.into_iter().map(resolve_key).collect();
        let request: Vec<_> = native_keys.iter().flatten().copied().collect();
        let results = request
            .first()
            .and_then(|(id, _)| self.query_with_argument(*id, |gpu| gpu.read_fields(&request)));
        let mut results = results.into_iter().flatten();
        let take_value = |field: Option<(u32, u32)>| {
            let (id, scope) = field?;
            filter_field_sentinel(
                id,
                self.record_result(CallSite::Field(id, scope), results.next()?)?,
            )
        };
        native_keys.into_iter().map(take_value).collect()
    }

    pub(crate) fn read_field(&mut self, id: u32) -> Option<f64> {
        self.read_fields([(id, 0)])[0]
    }

    /// Reads one field for each key in one call, and stores it divided by `divisor`.
    pub(crate) fn read_fields_into<K: Enum + Copy>(
        &mut self,
        fields: &[(u32, K)],
        divisor: f64,
        out: &mut ReadingMap<K>,
    ) {
        let values = self.read_fields(fields.iter().map(|(id, _)| (*id, 0)));
        for ((_, key), value) in fields.iter().zip(values) {
            out[*key] = value.map(|value| value / divisor);
        }
    }

    /// Reads the fields in one call.
    pub(crate) fn read_field_array<const N: usize>(&mut self, ids: [u32; N]) -> [Reading; N] {
        let values = self.read_fields(ids.map(|id| (id, 0)));
        std::array::from_fn(|index| values[index])
    }
}
