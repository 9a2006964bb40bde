//! Recovery from a corrupt journal.

use std::io;

use gpuwarden_device::WriteOperation;
use serde_json::json;

use super::fixture::{Fixture, MEMORY_MHZ, parse_policy};
use crate::{ActiveHolds, EnforcerTask, JournalStore, StoreLockGuard, Timestamp};

/// A store whose corrupt journal is removed after a number of loads.
struct CorruptStore {
    remaining_load_count: u32,
    saved_bytes: Option<Vec<u8>>,
}

impl JournalStore for CorruptStore {
    fn get_location(&self) -> String {
        "in memory".into()
    }

    fn try_lock(&mut self) -> io::Result<StoreLockGuard> {
        Ok(Box::new(()))
    }

    fn load_journal_bytes(&mut self) -> io::Result<Option<Vec<u8>>> {
        let is_corrupt = self.remaining_load_count > 0;
        self.remaining_load_count = self.remaining_load_count.saturating_sub(1);
        Ok(if is_corrupt { Some(b"{".into()) } else { self.saved_bytes.clone() })
    }

    fn save_journal_bytes(&mut self, journal: &[u8]) -> io::Result<()> {
        self.saved_bytes = Some(journal.into());
        Ok(())
    }

    fn read_holds(&mut self, _now: Timestamp) -> ActiveHolds {
        ActiveHolds::default()
    }

    fn has_enforcer(&mut self) -> bool {
        true
    }
}

/// Without the originals, the rule would resolve to a lock.
#[test]
fn originals_are_read_before_first_write_after_recovery() {
    for remaining_load_count in 0..12 {
        let store = Box::new(CorruptStore { remaining_load_count, saved_bytes: None });
        let policy = parse_policy(json!({"rules": [{"sm": "1410"}]}));
        let mut fixture = Fixture::with_store(policy, EnforcerTask::Enforce, store);
        fixture.run_passes(30);
        let expected = [WriteOperation::Application { sm: 1410, memory: MEMORY_MHZ }];
        assert_eq!(fixture.device.writes, expected, "after {remaining_load_count} loads");
    }
}
