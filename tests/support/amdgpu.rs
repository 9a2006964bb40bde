//! A model of amdgpu's sysfs clock attributes. It rejects the same writes as `smu_v13_0_6_ppt.c`
//! and `sienna_cichlid_ppt.c` in Linux 6.12.

use std::{io, sync::Arc};

use gpuwarden_backends::amd::{self, AmdWriter, SysfsAttributes};
use gpuwarden_device::{DeviceLimits, DeviceSettings, DeviceWriter, GpuIdentity, WriteOperation};
use gpuwarden_enforcer::Device;
use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChipFamily {
    Instinct,
    Rdna,
    /// An RX 5500 XT, whose factory lower bound is below the minimum that `navi10_ppt.c` accepts.
    Rdna1,
    Rdna4,
}

pub const FACTORY_BOUNDS_MHZ: [u32; 2] = [500, 2100];

pub struct FakeAmdDriver {
    chip: ChipFamily,
    pub performance_level: String,
    pub bounds_mhz: [u32; 2],
    /// The bounds that the `c` command commits. As in the real driver, they persist when
    /// `performance_level` changes.
    pub staged_bounds_mhz: [u32; 2],
    pub memory_clocks_mhz: [u32; 2],
    pub is_read_only: bool,
    pub commands: Vec<String>,
    /// The number of commands that are processed before one fails with a timeout.
    pub commands_until_failure: Option<u32>,
}

impl FakeAmdDriver {
    fn get_min_clock_mhz(&self) -> u32 {
        if self.chip == ChipFamily::Rdna1 { 800 } else { FACTORY_BOUNDS_MHZ[0] }
    }

    fn set_performance_level(&mut self, level: &str) -> Option<()> {
        if self.chip == ChipFamily::Instinct {
            ["auto", "manual", "perf_determinism"].contains(&level).then_some(())?;
            if self.performance_level == "perf_determinism" {
                self.bounds_mhz[1] = FACTORY_BOUNDS_MHZ[1];
            }
            if level == "auto" {
                self.bounds_mhz = FACTORY_BOUNDS_MHZ;
            }
        }
        self.performance_level = level.into();
        Some(())
    }

    fn apply_overdrive_command(&mut self, command: &str) -> Option<()> {
        let is_instinct = self.chip == ChipFamily::Instinct;
        (!is_instinct || self.performance_level != "auto").then_some(())?;
        let parse_mhz = |text: &str| text.parse::<u32>().ok();
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["s", "0", min_mhz] => {
                self.staged_bounds_mhz[0] = parse_mhz(min_mhz).filter(|min_mhz| {
                    *min_mhz >= self.get_min_clock_mhz()
                        && (is_instinct || *min_mhz <= self.staged_bounds_mhz[1])
                })?
            }
            ["s", "1", max_mhz] => {
                self.staged_bounds_mhz[1] = parse_mhz(max_mhz).filter(|max_mhz| {
                    *max_mhz <= FACTORY_BOUNDS_MHZ[1]
                        && (is_instinct || *max_mhz >= self.staged_bounds_mhz[0])
                })?
            }
            ["m", "1", max_mhz] if !is_instinct => self.memory_clocks_mhz[1] = parse_mhz(max_mhz)?,
            ["c"]
                if self.performance_level == "perf_determinism"
                    && self.staged_bounds_mhz[1] < FACTORY_BOUNDS_MHZ[0] =>
            {
                return None;
            }
            ["c"] if self.performance_level == "perf_determinism" => {
                self.bounds_mhz = [FACTORY_BOUNDS_MHZ[0], self.staged_bounds_mhz[1]]
            }
            ["c"] if is_instinct && self.staged_bounds_mhz[0] >= self.staged_bounds_mhz[1] => {
                return None;
            }
            ["c"] => {
                self.bounds_mhz = self.staged_bounds_mhz;
                self.memory_clocks_mhz[0] = self.memory_clocks_mhz[1];
            }
            _ => return None,
        }
        Some(())
    }
}

#[derive(Clone)]
pub struct FakeAmdCard(pub Arc<Mutex<FakeAmdDriver>>);

impl SysfsAttributes for FakeAmdCard {
    fn read_attribute(&self, name: &str) -> io::Result<Vec<u8>> {
        let driver = self.0.lock();
        let FakeAmdDriver {
            chip,
            performance_level,
            bounds_mhz: [min_mhz, max_mhz],
            memory_clocks_mhz: [memory_mhz, _],
            ..
        } = &*driver;
        let range_min_mhz = driver.get_min_clock_mhz();
        let common_sections = format!(
            "OD_MCLK:\n0: 97Mhz\n1: {memory_mhz}MHz\nOD_VDDGFX_OFFSET:\n-50mV\nOD_RANGE:\nSCLK: {range_min_mhz}Mhz 5000Mhz\nMCLK: 674Mhz 1500Mhz\n"
        );
        Ok(match (name, chip) {
            ("uevent", _) => "DRIVER=amdgpu\nPCI_SLOT_NAME=0000:05:00.0\n".into(),
            ("power_dpm_force_performance_level", _) => performance_level.clone(),
            ("pp_dpm_sclk", _) => format!("0: {min_mhz}Mhz *\n1: {max_mhz}Mhz\n"),
            ("pp_dpm_mclk", _) => "0: 96Mhz *\n1: 1000Mhz\n".into(),
            ("pp_od_clk_voltage", ChipFamily::Instinct) => {
                format!("OD_SCLK:\n0: {min_mhz}Mhz\n1: {max_mhz}Mhz\n")
            }
            ("pp_od_clk_voltage", ChipFamily::Rdna | ChipFamily::Rdna1) => {
                format!("OD_SCLK:\n0: {min_mhz}Mhz\n1: {max_mhz}Mhz\n{common_sections}")
            }
            ("pp_od_clk_voltage", ChipFamily::Rdna4) => {
                format!("OD_SCLK_OFFSET:\n300Mhz\n{common_sections}")
            }
            _ => return Err(io::ErrorKind::NotFound.into()),
        }
        .into())
    }

    fn write_attribute(&self, name: &str, command: &str) -> io::Result<()> {
        let mut driver = self.0.lock();
        if driver.is_read_only {
            return Err(io::Error::from_raw_os_error(nix::libc::EACCES));
        }
        if driver.commands_until_failure.take_if(|remaining_count| *remaining_count == 0).is_some()
        {
            return Err(io::ErrorKind::TimedOut.into());
        }
        driver.commands_until_failure =
            driver.commands_until_failure.map(|remaining_count| remaining_count - 1);
        let result = if name == "pp_od_clk_voltage" {
            driver.apply_overdrive_command(command)
        } else {
            driver.set_performance_level(command)
        };
        driver
            .commands
            .push(format!("{command}{}", if result.is_some() { "" } else { " (refused)" }));
        result.ok_or(io::ErrorKind::InvalidInput.into())
    }

    fn find_hwmon_path(&self) -> Option<String> {
        None
    }
}

/// A `Device` that runs the production AMD settings reader and writer on `FakeAmdDriver`.
pub struct AmdGpu {
    pub card: FakeAmdCard,
    pub identity: GpuIdentity,
}

impl AmdGpu {
    pub fn new(chip: ChipFamily, performance_level: &str, bounds_mhz: [u32; 2]) -> Self {
        let driver = FakeAmdDriver {
            chip,
            performance_level: performance_level.into(),
            bounds_mhz,
            staged_bounds_mhz: bounds_mhz,
            memory_clocks_mhz: [1000; 2],
            is_read_only: false,
            commands: Vec::new(),
            commands_until_failure: None,
        };
        let card = FakeAmdCard(Arc::new(Mutex::new(driver)));
        Self {
            identity: GpuIdentity {
                pci_bus_id: card.read_amdgpu_address(),
                ..GpuIdentity::default()
            },
            card,
        }
    }

    pub fn read_limits(&self) -> DeviceLimits {
        amd::read_limits(&self.card, Some(FACTORY_BOUNDS_MHZ[1]))
    }
}

impl Device for AmdGpu {
    fn get_identity(&self) -> &GpuIdentity {
        &self.identity
    }

    fn read_settings(&mut self, _: bool) -> gpuwarden_device::Result<DeviceSettings> {
        Ok(amd::read_settings(&self.card))
    }

    fn list_processes(&mut self) -> gpuwarden_device::Result<Vec<u32>> {
        Ok(Vec::new())
    }

    fn write_setting(&mut self, operation: &WriteOperation) -> gpuwarden_device::Result<()> {
        AmdWriter::new(self.card.clone(), &self.identity).apply_write(operation)
    }
}
