//! Configures a fake node from the card and driver profiles in `tests/data/profiles`.

use std::sync::LazyLock;

use gpuwarden_backends::sim::CardProfile;
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    NvmlFault, TestNode,
    hardware::{DriverRelease, FakeGpuState, PcieLink},
    nvml,
};

#[derive(Clone, Debug, Deserialize)]
pub struct GpuModelProfile {
    pub id: String,
    pub name: String,
    #[serde(rename = "oldest_driver")]
    pub min_driver_branch: u32,
    #[serde(rename = "unsupported")]
    pub unsupported_calls: Vec<String>,
    #[serde(rename = "mig")]
    pub is_mig_enabled: bool,
    #[serde(rename = "virtualization")]
    pub virtualization_mode: u32,
    brand: u32,
    architecture: u32,
    #[serde(rename = "capability")]
    compute_capability: (i32, i32),
    pcie: Option<PcieLink>,
    #[serde(rename = "nvlinks")]
    nvlink_count: u32,
    #[serde(rename = "nvlinks_up")]
    active_nvlink_count: u32,
    #[serde(rename = "fans")]
    fan_count: u32,
    #[serde(rename = "gpm")]
    has_gpm: bool,
    #[serde(rename = "ecc")]
    has_ecc: bool,
    #[serde(rename = "row_remapping")]
    has_row_remapping: bool,
    #[serde(rename = "idle_level")]
    has_idle_level: bool,
    #[serde(rename = "events")]
    has_events: bool,
    #[serde(flatten)]
    pub card: CardProfile,
}

fn parse_toml_array<T: DeserializeOwned>(text: &str, key: &str) -> Vec<T> {
    let file = config::File::from_str(text, config::FileFormat::Toml);
    config::Config::builder().add_source(file).build().unwrap().get(key).unwrap()
}

pub static CARD_PROFILES: LazyLock<Vec<GpuModelProfile>> =
    LazyLock::new(|| parse_toml_array(include_str!("../data/profiles/cards.toml"), "cards"));
pub static DRIVER_RELEASES: LazyLock<Vec<DriverRelease>> =
    LazyLock::new(|| parse_toml_array(include_str!("../data/profiles/drivers.toml"), "drivers"));

pub fn get_card_profile(id: &str) -> GpuModelProfile {
    CARD_PROFILES.iter().find(|card| card.id == id).unwrap().clone()
}

pub fn get_driver_release(branch: &str) -> DriverRelease {
    DRIVER_RELEASES.iter().find(|release| release.version.starts_with(branch)).unwrap().clone()
}

/// Returns every card that the driver branch `branch` supports.
pub fn list_supported_cards(branch: &str) -> Vec<GpuModelProfile> {
    CARD_PROFILES
        .iter()
        .filter(|card| card.min_driver_branch <= branch.parse().unwrap())
        .cloned()
        .collect()
}

/// The calls that succeed even on a card with `unsupported = ["*"]`.
const IDENTITY_CALLS: [&str; 4] = [
    "nvmlDeviceGetHandleByIndex_v2",
    "nvmlDeviceGetName",
    "nvmlDeviceGetUUID",
    "nvmlDeviceGetCudaComputeCapability",
];

// Values from `nvml.h`.
const ARCHITECTURE_HOPPER: u32 = 9;
const FABRIC_STATE_COMPLETED: u8 = 3;

impl GpuModelProfile {
    fn configure_gpu(&self, gpu: &mut FakeGpuState) {
        gpu.model.card = self.card.clone();
        gpu.model.reset_settings();
        gpu.model.mig_devices = self.is_mig_enabled.then(Vec::new);
        gpu.name = self.name.clone().into();
        gpu.brand = self.brand;
        gpu.architecture = self.architecture;
        gpu.capability = self.compute_capability;
        gpu.virtualization = self.virtualization_mode;
        gpu.fan_count = self.fan_count;
        gpu.has_idle_level = self.has_idle_level;
        gpu.pcie = self.pcie.unwrap_or_default();
        gpu.nvlink_count = self.nvlink_count;
        gpu.nvlink_states =
            (self.active_nvlink_count..self.nvlink_count).map(|link| (link, 0)).collect();
        let has_fabric = self.active_nvlink_count > 0 && self.architecture >= ARCHITECTURE_HOPPER;
        gpu.fabric = (if has_fabric { FABRIC_STATE_COMPLETED } else { 0 }, 0, 0);

        let pcie_calls = [
            "CurrPcieLinkGeneration",
            "MaxPcieLinkGeneration",
            "CurrPcieLinkWidth",
            "MaxPcieLinkWidth",
        ]
        .map(|name| format!("nvmlDeviceGet{name}"));
        let calls_by_feature: [(bool, &[&str]); 5] = [
            (self.pcie.is_some(), &pcie_calls.each_ref().map(String::as_str)),
            (self.has_gpm, &["nvmlGpmQueryDeviceSupport"]),
            (
                self.has_ecc,
                &[
                    "nvmlDeviceGetEccMode",
                    "nvmlDeviceGetMemoryErrorCounter",
                    nvml::FIELD_ECC_SBE_VOLATILE,
                    nvml::FIELD_ECC_DBE_VOLATILE,
                    nvml::FIELD_ECC_SBE_AGGREGATE,
                    nvml::FIELD_ECC_DBE_AGGREGATE,
                ],
            ),
            (
                self.has_row_remapping,
                &[
                    "nvmlDeviceGetRowRemapperHistogram",
                    nvml::FIELD_REMAPPED_CORRECTABLE,
                    nvml::FIELD_REMAPPED_UNCORRECTABLE,
                    nvml::FIELD_REMAP_PENDING,
                    nvml::FIELD_REMAP_FAILURE,
                ],
            ),
            (self.has_events, &["nvmlDeviceRegisterEvents"]),
        ];
        let missing_feature_calls = calls_by_feature
            .iter()
            .filter(|(has_feature, _)| !has_feature)
            .flat_map(|(_, calls)| calls.iter().copied());
        for call in missing_feature_calls.chain(self.unsupported_calls.iter().map(String::as_str)) {
            gpu.faults.insert(call.into(), nvml::NOT_SUPPORTED);
        }
        if self.unsupported_calls == ["*"] {
            gpu.faults.extend(IDENTITY_CALLS.map(|call| (call.into(), NvmlFault::DelayMs(0))));
        }
    }
}

impl TestNode {
    pub fn with_cards(branch: &str, cards: &[GpuModelProfile]) -> Self {
        let node = Self::with_gpus(cards.len() as u32);
        let release = get_driver_release(branch);
        if !release.missing_functions.is_empty() {
            node.remove_symbols(
                &release.missing_functions.iter().map(String::as_str).collect::<Vec<_>>(),
            );
        }
        node.with_driver(|driver| {
            driver.release = release;
            driver.logs_calls = false;
        });
        for (gpu_number, card) in (0..).zip(cards) {
            node.with_gpu(gpu_number, |gpu| card.configure_gpu(gpu));
        }
        node
    }

    pub fn with_card(branch: &str, id: &str) -> Self {
        Self::with_cards(branch, &[get_card_profile(id)])
    }
}
