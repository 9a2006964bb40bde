//! Tests that every released file format loads without data loss. The fixtures in
//! `tests/data/state` were written by released builds, and are never edited.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, time::Duration};

use gpuwarden_device::GpuIdentity;
use gpuwarden_enforcer::{Hold, HoldScope, Timestamp};
use serde::Serialize;
use serde_json::Value;
use tempfile::TempDir;

use crate::state::StateDirectory;

const GPU_DIRECTORY: &str = "gpus/nvidia-0";

/// A `state_dir` that contains one fixture.
struct InstalledFixture {
    state: StateDirectory,
    contents: Vec<u8>,
    _directory: TempDir,
}

impl InstalledFixture {
    /// Copies the fixture to `destination`, which is relative to the boot's directory.
    fn new(name: &str, destination: &str) -> Self {
        let permissions = fs::Permissions::from_mode(0o700);
        let directory = tempfile::Builder::new().permissions(permissions).tempdir().unwrap();
        let state = StateDirectory::open(directory.path()).unwrap();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/state").join(name);
        let contents = fs::read(source).unwrap();
        fs::create_dir_all(state.get_path(destination).parent().unwrap()).unwrap();
        fs::write(state.get_path(destination), &contents).unwrap();
        Self { state, contents, _directory: directory }
    }

    /// Asserts that `loaded` has every field of the fixture, with the same value.
    #[track_caller]
    fn assert_complete(&self, loaded: &impl Serialize) {
        let actual = serde_json::to_value(loaded).unwrap();
        let expected: Value = serde_json::from_slice(&self.contents).unwrap();
        for (field, value) in expected.as_object().unwrap() {
            assert_eq!(actual.get(field), Some(value), "field {field}");
        }
    }

    /// The same, for a struct that has no `version` field of its own.
    #[track_caller]
    fn assert_complete_with_version(&self, loaded: &impl Serialize) {
        let json = crate::state::encode_versioned(loaded).unwrap();
        self.assert_complete(&serde_json::from_slice::<Value>(&json).unwrap());
    }
}

#[test]
fn journal_loads_without_data_loss() {
    for name in ["journal-v1.json", "journal-v1-capped.json"] {
        let fixture = InstalledFixture::new(name, &format!("{GPU_DIRECTORY}/journal.json"));
        fixture.assert_complete(&fixture.state.load_journals()[0]);
    }
}

#[test]
fn health_loads_without_data_loss() {
    for name in ["health-v1.json", "health-v1-cleared.json"] {
        let fixture = InstalledFixture::new(name, "health/nvidia-0.json");
        fixture.assert_complete(fixture.state.load_health()[0].1.as_ref().unwrap());
    }
}

#[test]
fn clear_request_loads_without_data_loss() {
    let fixture = InstalledFixture::new("clear-request-unversioned.json", "health/nvidia-0.clear");
    fixture.assert_complete(fixture.state.load_clear_requests()[0].1.as_ref().unwrap());
}

#[test]
fn card_record_loads_without_data_loss() {
    let fixture = InstalledFixture::new("card-v1.json", "card.json");
    let record: Option<crate::health::CardRecord> =
        crate::state::read_versioned(&fixture.state.get_path("card.json")).unwrap();
    fixture.assert_complete_with_version(&record.unwrap());
}

#[test]
fn usage_loads_without_data_loss() {
    let fixture =
        InstalledFixture::new("usage-unversioned.json", &format!("{GPU_DIRECTORY}/usage.json"));
    fixture.assert_complete(&fixture.state.get_gpu_directory(&GpuIdentity::default()).load_usage());
}

#[test]
fn summary_log_loads_without_data_loss() {
    let fixture = InstalledFixture::new("summaries-v1.json", "summaries.json");
    fixture.assert_complete_with_version(&crate::service::SummaryLog::load_from(&fixture.state));
}

#[test]
fn diagnostic_loads_without_data_loss() {
    let fixture = InstalledFixture::new("diagnostic-v1.json", "health/nvidia-0.diagnostic");
    let (_, record) = fixture.state.load_diagnostics().remove(0);
    fixture.assert_complete_with_version(&record.unwrap().unwrap());
}

#[test]
fn job_loads_without_data_loss() {
    for name in ["job-unversioned-named.json", "job-unversioned-detected.json"] {
        let fixture = InstalledFixture::new(name, "jobs/1.json");
        fixture.assert_complete(&fixture.state.load_claims().jobs[0]);
    }
}

#[test]
fn hold_file_preserves_expiry_time() {
    const EXPIRY: Duration = Duration::new(4173, 514_606_606);
    for (file_name, owner, scope) in
        [("hold", "", HoldScope::All), ("hold.power.burn-in", "burn-in", HoldScope::Power)]
    {
        let fixture =
            InstalledFixture::new("hold-unversioned", &format!("{GPU_DIRECTORY}/{file_name}"));
        let directory = fixture.state.get_gpu_directory(&GpuIdentity::default());
        let get_holds =
            |since_boot| directory.load_active_holds(Timestamp { since_boot, unix_seconds: 0 }).0;
        let expected = Hold::Timed { owner: owner.into(), scope };
        assert_eq!(get_holds(EXPIRY - Duration::from_nanos(1)), [expected]);
        assert_eq!(get_holds(EXPIRY), []);
    }
}

#[test]
fn pending_restore_is_recognized() {
    assert!(
        InstalledFixture::new("pending-restore-unversioned", "debt").state.has_pending_restore()
    );
}
