//! Parses the versions of the binary `gpu_metrics` table whose layout is known. Performs no I/O.

use gpuwarden_device::ClockEventReasons;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MetricsField {
    Energy,
    /// The bitmask of active throttlers, in the chip-independent format and in the APU format.
    Throttlers,
    ApuThrottlers,
    /// The firmware's total tick count, followed by the residency counter of each limit.
    Ticks,
    ProchotTicks,
    PowerTicks,
    ThermalTicks,
    /// The shader activity in percent, accumulated over all ticks.
    ActivitySum,
    PcieWidth,
    /// In tenths of a GT/s.
    PcieSpeed,
    PcieRecoveries,
    XgmiReadKib,
    XgmiWrittenKib,
    XgmiState,
    DieClocks,
}

/// A field, its byte offset, the width of each value in bytes, and the value count.
type FieldLayout = (MetricsField, usize, usize, usize);

/// Returns the field layout from the kernel's `kgd_pp_interface.h`. One version has been observed
/// with two sizes, so both `version` and `size` must match.
#[rustfmt::skip]
fn get_fixed_layout(version: [u8; 2], size: usize) -> Option<&'static [FieldLayout]> {
    use MetricsField::*;
    Some(match (version, size) {
        ([1, 3], 120) => &[(Energy, 24, 8, 1), (PcieWidth, 74, 2, 1), (PcieSpeed, 76, 2, 1), (Throttlers, 112, 8, 1)],
        ([1, 4], 288) => &[
            (Energy, 24, 8, 1), (PcieWidth, 48, 2, 1), (PcieSpeed, 50, 2, 1),
            (XgmiReadKib, 104, 8, 8), (XgmiWrittenKib, 168, 8, 8), (DieClocks, 240, 2, 8),
        ],
        ([1, 5], 360) => &[
            (Energy, 88, 8, 1), (PcieWidth, 112, 2, 1), (PcieSpeed, 114, 2, 1),
            (XgmiReadKib, 176, 8, 8), (XgmiWrittenKib, 240, 8, 8), (DieClocks, 312, 2, 8),
        ],
        ([1, 6], 1664) => &[
            (Energy, 16, 8, 1), (Ticks, 32, 4, 1), (ProchotTicks, 36, 4, 1), (PowerTicks, 40, 4, 1),
            (ThermalTicks, 44, 4, 3), (PcieWidth, 60, 2, 1), (PcieSpeed, 62, 2, 1), (PcieRecoveries, 96, 8, 1),
            (ActivitySum, 68, 4, 1),
            (XgmiReadKib, 128, 8, 8), (XgmiWrittenKib, 192, 8, 8), (DieClocks, 264, 2, 8),
        ],
        ([1, 7], 2208) | ([1, 8], 3872) => &[
            (Energy, 24, 8, 1), (Ticks, 40, 4, 1), (ProchotTicks, 44, 4, 1), (PowerTicks, 48, 4, 1),
            (ThermalTicks, 52, 4, 3), (PcieWidth, 68, 2, 1), (PcieSpeed, 70, 2, 1), (PcieRecoveries, 104, 8, 1),
            (ActivitySum, 76, 4, 1),
            (XgmiReadKib, 136, 8, 8), (XgmiWrittenKib, 200, 8, 8), (XgmiState, 264, 2, 8), (DieClocks, 296, 2, 8),
        ],
        ([2, 1], 120) => &[(ApuThrottlers, 108, 4, 1)],
        ([2, 2], 128) | ([2, 3], 152) | ([2, 4], 168) => &[(Throttlers, 120, 8, 1)],
        ([3, 0], 264) => &[(ProchotTicks, 228, 4, 1), (PowerTicks, 232, 4, 3), (ThermalTicks, 248, 4, 2)],
        _ => return None,
    })
}

/// Parses the self-describing layout of version 1.9: an entry count, and then each entry's
/// descriptor followed by its values.
fn parse_dynamic_layout(bytes: &[u8]) -> Option<Vec<FieldLayout>> {
    use MetricsField::*;
    let mut layout = Vec::new();
    let mut offset = 8;
    for _ in 0..read_integer(bytes, 4, 4)? {
        let descriptor = read_integer(bytes, offset, 8)? as usize;
        let count = descriptor & 0x3ff;
        let id = descriptor >> 10 & 0x3ff;
        let value_type = descriptor >> 20 & 15;
        let width = *[1, 2, 4, 8].get(value_type / 2)?;
        let field = match id {
            7 => Some(Energy),
            9 => Some(Ticks),
            10 => Some(ProchotTicks),
            11 => Some(PowerTicks),
            12..=14 => Some(ThermalTicks),
            16 => Some(PcieWidth),
            17 => Some(PcieSpeed),
            20 => Some(ActivitySum),
            24 => Some(PcieRecoveries),
            29 => Some(XgmiReadKib),
            30 => Some(XgmiWrittenKib),
            31 => Some(XgmiState),
            33 => Some(DieClocks),
            _ => None,
        };
        layout.extend(field.map(|field| (field, offset + 8, width, count)));
        offset += 8 + width * count;
    }
    (offset <= bytes.len()).then_some(layout)
}

fn read_integer(bytes: &[u8], offset: usize, width: usize) -> Option<u64> {
    let mut value = [0; 8];
    value[..width].copy_from_slice(bytes.get(offset..offset + width)?);
    Some(u64::from_le_bytes(value))
}

/// Power and current limits; temperature limits; and the hot-regulator and PROCHOT signals. The
/// bits of an APU's CPU are excluded: 33 and 46, or 4 and 9.
const THROTTLER_MASKS: [u64; 3] = [0xff_00ff, 0xffd << 32, 0xb << 44];
const APU_THROTTLER_MASKS: [u64; 3] = [0b1_1001_1000_1111, 0b11 << 5, 1 << 10];
const HOTSPOT_BIT: u64 = 1 << 36;

pub(crate) const THROTTLE_REASONS: [ClockEventReasons; 3] =
    [ClockEventReasons::SW_POWER_CAP, ClockEventReasons::SW_THERMAL, ClockEventReasons::HW_THERMAL];

/// A parsed table. The default is empty, and represents an unreadable table.
#[derive(Default)]
pub(crate) struct GpuMetrics {
    bytes: Vec<u8>,
    layout: Vec<FieldLayout>,
}

impl GpuMetrics {
    pub(crate) fn parse(bytes: Vec<u8>) -> Option<Self> {
        let [low, high, format, content] = *bytes.first_chunk()?;
        let table_bytes = bytes.get(..u16::from_le_bytes([low, high]).into())?;
        let layout = match [format, content] {
            [1, 9] => parse_dynamic_layout(table_bytes)?,
            version => get_fixed_layout(version, table_bytes.len())?.to_vec(),
        };
        Some(Self { bytes, layout })
    }

    /// Iterates over the values of `field`. A value with all bits set is a sentinel, and yields
    /// `None`.
    pub(crate) fn iter_values(&self, field: MetricsField) -> impl Iterator<Item = Option<u64>> {
        let entries = self.layout.iter().filter(move |entry| entry.0 == field);
        entries.flat_map(move |&(_, offset, width, count)| {
            let all_ones = u64::MAX >> (64 - 8 * width);
            let read_value = move |index| read_integer(&self.bytes, offset + index * width, width);
            (0..count).map(move |index| read_value(index).filter(|value| *value != all_ones))
        })
    }

    pub(crate) fn get_value(&self, field: MetricsField) -> Option<u64> {
        self.iter_values(field).next()?
    }

    /// RDNA3 and RDNA4 cards set `HOTSPOT_BIT` nearly always, so it is ignored unless `may_be_hot` is true.
    pub(crate) fn get_throttle_reasons(&self, may_be_hot: bool) -> Option<ClockEventReasons> {
        let (bits, masks) = match self.get_value(MetricsField::Throttlers) {
            Some(bits) if may_be_hot => (bits, THROTTLER_MASKS),
            Some(bits) => (bits & !HOTSPOT_BIT, THROTTLER_MASKS),
            None => (self.get_value(MetricsField::ApuThrottlers)?, APU_THROTTLER_MASKS),
        };
        let active = masks.iter().zip(THROTTLE_REASONS).filter(|(mask, _)| bits & *mask != 0);
        Some(ClockEventReasons(active.map(|(_, reason)| reason.0).sum()))
    }
}

/// Parses `bytes` and reads every value, for the fuzzer.
#[cfg(feature = "fuzzing")]
pub fn exercise_metrics_parser(bytes: &[u8]) {
    let Some(table) = GpuMetrics::parse(bytes.into()) else { return };
    for (field, ..) in &table.layout {
        table.iter_values(*field).for_each(drop);
    }
    table.get_throttle_reasons(true);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fixed_table_parses_only_at_expected_size() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..5000 {
            let (version, expected_size) = rng
                .choice([([1, 3], 120), ([1, 6], 1664), ([1, 8], 3872), ([3, 0], 264_u16)])
                .unwrap();
            let size = if rng.bool() { expected_size } else { expected_size - 8 };
            let mut bytes = [&size.to_le_bytes()[..], &version].concat();
            bytes.resize(4000, 0xff);
            bytes.truncate(rng.usize(..4000));
            let is_valid = size == expected_size && bytes.len() >= size.into();
            let values = GpuMetrics::parse(bytes).map(|table| {
                (table.get_value(MetricsField::Energy), table.get_throttle_reasons(true))
            });
            assert_eq!(
                values,
                is_valid.then_some((None, None)),
                "version {version:?}, size {size}: sentinel fields must be None"
            );
        }
    }

    #[test]
    fn dynamic_table_parses_unless_truncated() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..2000 {
            let entry_count = rng.u32(1..20);
            let energy = rng.u64(..u64::MAX);
            let energy_index = rng.u32(..entry_count);
            let mut bytes = [[0, 0, 1, 9], entry_count.to_le_bytes()].concat();
            for index in 0..entry_count {
                if index == energy_index {
                    bytes.extend([1 | 7 << 10 | 6 << 20, energy].map(u64::to_le_bytes).concat());
                } else {
                    let count = rng.u64(..9);
                    let value_type = rng.u64(..8);
                    bytes
                        .extend((count | rng.u64(40..1024) << 10 | value_type << 20).to_le_bytes());
                    bytes.extend((0..count << (value_type / 2)).map(|_| rng.u8(..)));
                }
            }
            let truncated_byte_count = if rng.bool() { 0 } else { rng.usize(1..9) };
            let size = (bytes.len() - truncated_byte_count) as u16;
            bytes[..2].copy_from_slice(&size.to_le_bytes());
            let parsed_energy =
                GpuMetrics::parse(bytes).and_then(|table| table.get_value(MetricsField::Energy));
            assert_eq!(parsed_energy, (truncated_byte_count == 0).then_some(energy));
        }
    }
}
