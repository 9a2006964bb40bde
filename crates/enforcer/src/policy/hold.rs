//! Holds, which suspend enforcement of some or all of a GPU's settings.

use std::fmt;

use gpuwarden_device::SettingKind;
use serde::{Deserialize, Serialize};

use crate::EnforcerTask;

/// The settings that a hold covers.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum HoldScope {
    /// Both clocks and the power limit.
    All,
    /// The SM and memory clocks.
    Clocks,
    /// The power limit only.
    Power,
}

impl HoldScope {
    pub(crate) fn covers_setting(self, kind: SettingKind) -> bool {
        match self {
            Self::All => true,
            Self::Clocks => kind != SettingKind::PowerLimit,
            Self::Power => kind == SettingKind::PowerLimit,
        }
    }
}

/// A suspension of enforcement on one GPU.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    /// The hold of a running `gpuwarden run`.
    Run,
    /// A hold created by `gpuwarden hold`.
    Timed {
        /// The name of the hold's creator. May be empty.
        owner: String,
        /// The settings that the hold covers.
        scope: HoldScope,
    },
    /// Invariant 5: an unreadable hold file counts as a hold. Contains the read error.
    Unreadable(String),
}

impl Hold {
    /// Whether the hold applies to the setting `kind`.
    pub fn covers_setting(&self, kind: SettingKind) -> bool {
        match self {
            Self::Run | Self::Unreadable(_) => true,
            Self::Timed { scope, .. } => scope.covers_setting(kind),
        }
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (owner, scope) = match self {
            Self::Run => return write!(f, "by gpuwarden run"),
            Self::Unreadable(reason) => return write!(f, "by an unreadable hold: {reason}"),
            Self::Timed { owner, scope } => (owner, scope),
        };
        write!(f, "by {}", if owner.is_empty() { "gpuwarden hold" } else { owner })?;
        if *scope != HoldScope::All {
            write!(f, " ({scope} only)")?;
        }
        Ok(())
    }
}

/// The active holds on one GPU, sorted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ActiveHolds(pub Vec<Hold>);

impl ActiveHolds {
    pub(crate) fn has_run(&self) -> bool {
        self.0.contains(&Hold::Run)
    }

    pub(crate) fn covers_setting(&self, kind: SettingKind) -> bool {
        self.0.iter().any(|hold| hold.covers_setting(kind))
    }

    /// Returns the first hold that prevents `task` from writing the setting `kind`.
    pub(crate) fn find_blocking_hold(
        &self,
        task: &EnforcerTask,
        kind: SettingKind,
    ) -> Option<&Hold> {
        self.0.iter().find(|hold| hold.covers_setting(kind) && task.is_blocked_by(hold))
    }
}
