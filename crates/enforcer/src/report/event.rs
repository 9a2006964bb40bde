//! Setting changes detected or made in one pass, for the event log.

use std::fmt;

use gpuwarden_device::SettingKind;
use serde::{Serialize, Serializer, ser::SerializeMap};

/// A drift, write or write failure of one setting.
#[derive(Clone, Debug, PartialEq)]
pub struct SettingEvent {
    pub(crate) kind: SettingEventKind,
    pub(crate) setting_kind: SettingKind,
    pub(crate) old_value: Option<u32>,
    pub(crate) new_value: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum SettingEventKind {
    Drift,
    /// A write that corrects a drifted setting.
    Correction,
    /// Any other write, with the reason for it.
    Write(&'static str),
    WriteFailed(String),
}

/// The fields of an event in `/api/v1/events`. The values are in hertz or watts.
impl Serialize for SettingEvent {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("kind", <&str>::from(&self.kind))?;
        if !matches!(self.kind, SettingEventKind::WriteFailed(_)) {
            map.serialize_entry("setting", &self.setting_kind)?;
            for (key, value) in [("from", self.old_value), ("to", self.new_value)] {
                map.serialize_entry(
                    key,
                    &value.map(|value| self.setting_kind.to_base_units(value)),
                )?;
            }
        }
        map.end()
    }
}

impl fmt::Display for SettingEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} ", self.setting_kind.get_display_name())?;
        match &self.kind {
            SettingEventKind::Drift => write!(f, "drifted")?,
            SettingEventKind::Correction => write!(f, "was corrected")?,
            SettingEventKind::Write(_) => write!(f, "was set")?,
            SettingEventKind::WriteFailed(reason) => {
                return write!(f, "could not be set: {reason}");
            }
        }
        if let Some(old_value) =
            self.old_value.filter(|old_value| Some(*old_value) != self.new_value)
        {
            write!(f, " from {}", self.setting_kind.format_value(old_value))?;
        }
        if let Some(new_value) = self.new_value {
            write!(f, " to {}", self.setting_kind.format_value(new_value))?;
        }
        if let SettingEventKind::Write(reason) = self.kind {
            write!(f, " ({reason})")?;
        }
        Ok(())
    }
}
