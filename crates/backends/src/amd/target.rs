//! Derives a GPU's code target, as defined by the ROCm kernel libraries. Performs no I/O.

use gpuwarden_device::readings::CodeTarget;

use super::kfd::KfdNode;

const SRAMECC_PROCESSORS: [&str; 7] =
    ["gfx906", "gfx908", "gfx90a", "gfx940", "gfx941", "gfx942", "gfx950"];
const XNACK_ONLY_PROCESSORS: [&str; 11] = [
    "gfx801", "gfx810", "gfx900", "gfx902", "gfx904", "gfx909", "gfx90c", "gfx1010", "gfx1011",
    "gfx1012", "gfx1013",
];
const SRAMECC_CAPABILITY: u64 = 1 << 26;
/// The value of the `noretry` module parameter that selects the default of the chip.
pub(crate) const NORETRY_AUTO: i32 = -1;

/// Formats KFD's `gfx_target_version` as a processor name: 90010 becomes `gfx90a`.
pub(crate) fn format_processor_name(version: u64) -> Option<String> {
    let name = format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100);
    match name.as_str() {
        "gfx000" => None,
        "gfx800" | "gfx802" | "gfx804" => Some("gfx803".into()),
        "gfx901" => Some("gfx900".into()),
        _ => Some(name),
    }
}

/// Whether xnack is enabled by default for a process with access to GPUs of all these `versions`.
/// `noretry` is the amdgpu module parameter.
pub(crate) fn is_xnack_default(versions: impl IntoIterator<Item = u64>, noretry: i32) -> bool {
    versions.into_iter().all(|version| match (version, noretry) {
        (..90_000, _) => true,
        (100_000.., _) => false,
        (_, NORETRY_AUTO) => format_processor_name(version)
            .is_some_and(|name| name != "gfx900" && !SRAMECC_PROCESSORS.contains(&name.as_str())),
        (_, noretry) => noretry == 0,
    })
}

pub(crate) fn get_code_target(node: &KfdNode, xnack_by_default: bool) -> Option<CodeTarget> {
    let processor = format_processor_name(node.get_gfx_version())?;
    let has_sramecc = SRAMECC_PROCESSORS.contains(&processor.as_str());
    let xnack = (has_sramecc || XNACK_ONLY_PROCESSORS.contains(&processor.as_str()))
        .then_some(xnack_by_default);
    // The libraries hard-code this value, since old drivers misreported it.
    let assumed_sramecc = ["gfx906", "gfx908"].contains(&processor.as_str()).then_some(true);
    let reported_sramecc = match node.get_property("capability") {
        Some(bits) if has_sramecc => Some(bits & SRAMECC_CAPABILITY != 0),
        _ => assumed_sramecc,
    };
    Some(CodeTarget::Amd { processor, xnack, assumed_sramecc, reported_sramecc })
}
