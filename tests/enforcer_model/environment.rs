//! The simulated GPU, journal store and node lock that the processes share. Faults can be injected,
//! and a process can crash before any journal save or GPU write.

use std::{io, sync::Arc, time::Duration};

use gpuwarden_device::{DeviceSettings, Error, GpuIdentity, SettingKind, WriteOperation};
use gpuwarden_enforcer::{
    ActiveHolds, Device, GpuUsers, Hold, JournalStore, LockError, NodeLock, StoreLockGuard,
    Timestamp,
};
use parking_lot::{Mutex, MutexGuard};

use crate::{
    hardware::{Hardware, HardwareState},
    oracle::Oracle,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WriteFault {
    Fails,
    /// The write returns success and has no effect.
    Ignored,
    FailsMidway,
    /// The write is applied, but returns an error.
    TimesOut,
    /// The write is applied, and then the driver becomes unavailable.
    LosesDriver,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReadFault {
    Fails,
    /// The application clock getters return "not supported".
    LacksClocks,
}

#[derive(Debug, Default)]
pub struct InjectedFaults {
    /// Steps until the current process crashes. Its later saves and writes have no effect.
    pub steps_until_crash: Option<u32>,
    pub is_disk_full: bool,
    pub is_driver_down: bool,
    pub next_write_fault: Option<WriteFault>,
    pub read_fault: Option<ReadFault>,
    /// Reading the device limits fails, which must not block a restore.
    pub has_partial_limits: bool,
}

pub struct Environment {
    pub hardware: Hardware,
    pub initial_state: HardwareState,
    pub oracle: Oracle,
    pub faults: InjectedFaults,
    pub now: Duration,
    /// The active hold and its expiry time.
    pub hold: Option<(Hold, Duration)>,
    pub users: GpuUsers,
    pub processes: Vec<u32>,
    pub lock_owner: Option<usize>,
    pub journal: Option<Vec<u8>>,
    /// Whether the current process must not write to a held setting.
    pub must_respect_holds: bool,
    pub writes: Vec<(Duration, WriteOperation)>,
    pub last_writer_id: usize,
    pub failed_read_count: u32,
}

impl Environment {
    pub fn get_timestamp(&self) -> Timestamp {
        Timestamp { since_boot: self.now, unix_seconds: self.now.as_secs() }
    }

    /// Decrements `steps_until_crash`, and returns false if the process has crashed.
    fn try_consume_step(&mut self) -> bool {
        self.faults.steps_until_crash =
            self.faults.steps_until_crash.map(|steps| steps.saturating_sub(1));
        self.faults.steps_until_crash != Some(0)
    }

    /// Applies `change` to the hardware as an external writer, and records it in the oracle.
    pub fn apply_external_change(&mut self, change: impl FnOnce(&mut Hardware)) {
        let before = self.hardware.get_state();
        change(&mut self.hardware);
        self.oracle.record_external_change(&before, &self.hardware.get_state());
    }
}

/// One process's handle to the shared [`Environment`].
#[derive(Clone)]
pub struct EnvironmentHandle {
    environment: Arc<Mutex<Environment>>,
    pub identity: Arc<GpuIdentity>,
    pub process_id: usize,
}

impl EnvironmentHandle {
    pub fn new(hardware: Hardware) -> Self {
        let mut oracle = Oracle::default();
        oracle.record_external_change(&Default::default(), &hardware.get_state());
        let identity = Arc::new(hardware.get_identity());
        let environment = Environment {
            initial_state: hardware.get_state(),
            hardware,
            oracle,
            faults: InjectedFaults::default(),
            now: Duration::ZERO,
            hold: None,
            users: GpuUsers::default(),
            processes: Vec::new(),
            lock_owner: None,
            journal: None,
            must_respect_holds: false,
            writes: Vec::new(),
            last_writer_id: 0,
            failed_read_count: 0,
        };
        Self { environment: Arc::new(Mutex::new(environment)), identity, process_id: 0 }
    }

    pub fn lock_environment(&self) -> MutexGuard<'_, Environment> {
        self.environment.lock()
    }
}

impl JournalStore for EnvironmentHandle {
    fn get_location(&self) -> String {
        "in-memory test store".into()
    }

    fn try_lock(&mut self) -> io::Result<StoreLockGuard> {
        Ok(Box::new(()))
    }

    fn load_journal_bytes(&mut self) -> io::Result<Option<Vec<u8>>> {
        Ok(self.lock_environment().journal.clone())
    }

    fn save_journal_bytes(&mut self, journal: &[u8]) -> io::Result<()> {
        let mut environment = self.lock_environment();
        if !environment.try_consume_step() || environment.faults.is_disk_full {
            return Err(io::ErrorKind::StorageFull.into());
        }
        environment.journal = Some(journal.into());
        Ok(())
    }

    fn read_holds(&mut self, now: Timestamp) -> ActiveHolds {
        let mut environment = self.lock_environment();
        environment.hold.take_if(|(_, expiry)| *expiry <= now.since_boot);
        ActiveHolds(environment.hold.iter().map(|(hold, _)| hold.clone()).collect())
    }

    fn has_enforcer(&mut self) -> bool {
        self.lock_environment().lock_owner.is_some()
    }
}

impl NodeLock for EnvironmentHandle {
    fn try_acquire(&mut self) -> Result<(), LockError> {
        let owner = *self.lock_environment().lock_owner.get_or_insert(self.process_id);
        if owner == self.process_id { Ok(()) } else { Err(LockError::AlreadyLocked) }
    }

    fn release_lock(&mut self) {
        self.lock_environment().lock_owner.take_if(|owner| *owner == self.process_id);
    }
}

impl Device for EnvironmentHandle {
    fn get_identity(&self) -> &GpuIdentity {
        &self.identity
    }

    fn read_settings(&mut self, with_range: bool) -> gpuwarden_device::Result<DeviceSettings> {
        let mut environment = self.lock_environment();
        let mut settings = environment.hardware.read_settings(with_range);
        match environment.faults.read_fault {
            _ if environment.faults.is_driver_down => {
                return Err(Error::DriverUnavailable("injected driver outage".into()));
            }
            Some(ReadFault::Fails) => {
                environment.failed_read_count += 1;
                return Err(Error::Other("injected read failure".into()));
            }
            Some(ReadFault::LacksClocks) if settings.direct_values.sm.is_some() => {
                environment.failed_read_count += 1;
                settings = environment.hardware.read_settings(true);
                settings.direct_values.sm = None;
                settings.direct_values.memory = None;
            }
            _ => {}
        }
        Ok(settings)
    }

    fn list_processes(&mut self) -> gpuwarden_device::Result<Vec<u32>> {
        Ok(self.lock_environment().processes.clone())
    }

    fn write_setting(&mut self, write: &WriteOperation) -> gpuwarden_device::Result<()> {
        let mut environment = self.lock_environment();
        if let WriteOperation::Lock { clock, .. } = write {
            environment.oracle.record_lock_attempt(*clock);
        } else if let WriteOperation::SmCeiling { .. } = write {
            environment.oracle.record_lock_attempt(SettingKind::Sm);
        }
        if !environment.try_consume_step() || environment.faults.is_driver_down {
            return Err(Error::DriverUnavailable("injected driver outage".into()));
        }
        let kind = if let WriteOperation::PowerLimit { .. } = write {
            SettingKind::PowerLimit
        } else {
            SettingKind::Sm
        };
        let is_held = environment.hold.as_ref().is_some_and(|(hold, _)| hold.covers_setting(kind));
        let may_apply_cap =
            kind == SettingKind::PowerLimit && !environment.oracle.known_caps_milliwatts.is_empty();
        assert!(
            !environment.must_respect_holds || !is_held || may_apply_cap,
            "write to held setting {kind}: {write}"
        );
        let before = environment.hardware.get_state();
        let injected_error = Err(Error::Other("injected write failure".into()));
        // An ignored unlock is undetectable, so `Ignored` does not apply to it.
        let is_unlock = matches!(write, WriteOperation::Unlock { restore_range: None, .. });
        // Nor does it apply to a memory lock that the GPU rejects: the GPU would also reject the
        // unlock, so the restore would fail.
        let is_rejected = matches!(write, WriteOperation::Lock { clock: SettingKind::Memory, .. })
            && environment
                .hardware
                .as_nvidia_mut()
                .is_some_and(|gpu| gpu.quirks.rejects_memory_lock);
        let result = match environment.faults.next_write_fault.take() {
            Some(WriteFault::Fails) => injected_error,
            Some(WriteFault::Ignored) if !is_unlock && !is_rejected => Ok(()),
            Some(WriteFault::FailsMidway) => environment.hardware.apply_partial_write(write),
            Some(WriteFault::TimesOut) => {
                environment.hardware.write_setting(write).and(injected_error)
            }
            Some(WriteFault::LosesDriver) => {
                environment.faults.is_driver_down = true;
                environment
                    .hardware
                    .write_setting(write)
                    .and(Err(Error::DriverUnavailable("injected driver outage after write".into())))
            }
            _ => environment.hardware.write_setting(write),
        };
        let after = environment.hardware.get_state();
        let now = environment.now;
        let can_be_journaled = result.is_ok()
            && !environment.faults.is_disk_full
            && environment.faults.steps_until_crash.is_none();
        environment.oracle.record_write(&before, &after, can_be_journaled);
        environment.last_writer_id = self.process_id;
        environment.writes.push((now, write.clone()));
        result
    }
}
