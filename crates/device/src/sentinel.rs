//! The all-ones sentinels that drivers and firmware return for an unavailable value.

/// Returns `None` for the sentinel of a 32- or 64-bit field, such as one in milliwatts or bytes.
pub fn filter_sentinel<T: Copy + Into<u64>>(raw: T) -> Option<T> {
    const SENTINELS: [u64; 4] = [i32::MAX as u64, u32::MAX as u64, i64::MAX as u64, u64::MAX];
    (!SENTINELS.contains(&raw.into())).then_some(raw)
}

/// As [`filter_sentinel`], for a field that may be 16 bits wide in the firmware, such as one in
/// megahertz, degrees or percent. The driver widens its sentinel to 65,535.
pub fn filter_16_bit_sentinel<T: Copy + Into<u64>>(raw: T) -> Option<T> {
    filter_sentinel(raw).filter(|raw| (*raw).into() != u64::from(u16::MAX))
}
