//! Reads and writes sysfs attributes. Any attribute may be missing.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
    str::FromStr,
};

use gpuwarden_device::{PciAddress, filter_16_bit_sentinel, filter_sentinel};

/// The attributes of a device, addressed by path relative to its sysfs directory. Tests implement
/// this trait with a mock driver.
pub trait SysfsAttributes: Send {
    /// Reads the raw contents of the attribute `name`.
    fn read_attribute(&self, name: &str) -> io::Result<Vec<u8>>;

    /// Writes `command` to the attribute `name`. The driver treats each write as one command.
    fn write_attribute(&self, name: &str, command: &str) -> io::Result<()>;

    /// Returns the relative path of the hwmon directory, whose number changes on a driver reload.
    fn find_hwmon_path(&self) -> Option<String>;

    /// Reads `name` as trimmed text, without the NUL bytes that some kernels include. Returns
    /// `None` if it is empty.
    fn read_text(&self, name: &str) -> Option<String> {
        let text = String::from_utf8_lossy(&self.read_attribute(name).ok()?).replace('\0', "");
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// Reads the PCI address from `uevent`. Returns `None` unless the device is bound to amdgpu.
    fn read_amdgpu_address(&self) -> Option<PciAddress> {
        let uevent = self.read_text("uevent")?;
        let get_value = |key| uevent.lines().find_map(|line| line.strip_prefix(key));
        if get_value("DRIVER=")? == "amdgpu" {
            get_value("PCI_SLOT_NAME=")?.parse().ok()
        } else {
            None
        }
    }

    /// Reads the UUID in the format of the ROCm tools, or an empty string if the card has none.
    fn read_uuid(&self) -> String {
        let id = self
            .read_text("unique_id")
            .and_then(|id| u64::from_str_radix(id.trim_start_matches("0x"), 16).ok());
        id.map_or_default(|id| format!("GPU-{id:016x}"))
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct SysfsDirectory(pub PathBuf);

impl SysfsDirectory {
    pub(crate) fn join(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    /// Lists the entries whose names start with `prefix`, each with its name suffix, sorted by
    /// name.
    pub(crate) fn list_children(
        &self,
        prefix: &str,
    ) -> impl Iterator<Item = (String, Self)> + use<> {
        let match_entry = |entry: fs::DirEntry| {
            Some((entry.file_name().to_str()?.strip_prefix(prefix)?.to_owned(), Self(entry.path())))
        };
        let mut children: Vec<_> =
            fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(match_entry).collect();
        children.sort_by(|a, b| a.0.cmp(&b.0));
        children.into_iter()
    }

    pub(crate) fn parse_attribute<T: FromStr>(&self, name: &str) -> Option<T> {
        self.read_text(name)?.parse().ok()
    }

    /// Reads the integer attribute `name`, divided by `divisor`. Returns `None` for a sentinel.
    pub(crate) fn read_scaled_value(&self, name: &str, divisor: f64) -> Option<f64> {
        let raw: i64 = self.parse_attribute(name)?;
        let value = raw as f64 / divisor;
        // The firmware's 16-bit fields have a resolution of one unit or coarser, so 65.535 W is
        // valid.
        let filter =
            if value < u16::MAX.into() { filter_sentinel::<u64> } else { filter_16_bit_sentinel };
        // The kernel scales some of the firmware's sentinels before it exposes them.
        let is_sentinel = [1, 1000, 1_000_000]
            .iter()
            .any(|scale| raw > 0 && raw % scale == 0 && filter((raw / scale) as u64).is_none());
        (!is_sentinel).then_some(value)
    }
}

impl SysfsAttributes for SysfsDirectory {
    fn read_attribute(&self, name: &str) -> io::Result<Vec<u8>> {
        fs::read(self.0.join(name))
    }

    fn write_attribute(&self, name: &str, command: &str) -> io::Result<()> {
        fs::File::options()
            .write(true)
            .truncate(true)
            .open(self.0.join(name))?
            .write_all(format!("{command}\n").as_bytes())
    }

    fn find_hwmon_path(&self) -> Option<String> {
        self.join("hwmon")
            .list_children("hwmon")
            .next()
            .map(|(number, _)| format!("hwmon/hwmon{number}"))
    }
}
