//! Event sets. The mapping from XIDs to event types follows NVIDIA's open kernel modules.

use std::{collections::VecDeque, fs::File, time::Duration};

use nvml_wrapper_sys::bindings as sys;

use crate::{
    call::*,
    hardware::{FakeGpuState, NvmlFault},
};

const DOUBLE_BIT_ECC_EVENT: u64 = 0x2;
const XID_EVENT: u64 = 0x8;
const UNAVAILABLE_EVENT: u64 = 0x4000;
const RECOVERY_ACTION_EVENT: u64 = 0x8000;

const DOUBLE_BIT_ECC_XID: u64 = 48;
const FALLEN_OFF_BUS_XID: u64 = 79;
const GSP_TIMEOUT_XID: u64 = 119;
const GSP_ERROR_XID: u64 = 120;
const INITIALIZATION_ERROR_XID: u64 = 143;
const RECOVERY_ACTION_XID: u64 = 154;

const CHANNELS_PER_PROCESS: usize = 8;

/// An event set. Like NVML's, it owns a file descriptor, so that tests can detect a leaked set.
pub(crate) struct EventSet {
    _descriptor: File,
    handle: Option<FakeHandle>,
    event_types: u64,
    /// The number of the GPU's XIDs that have been queued.
    queued_xid_count: usize,
    queue: VecDeque<(u64, u64, Option<u32>)>,
}

/// Returns the type and data of each event that the XID `code` generates.
fn build_xid_events(code: u64, gpu: &FakeGpuState) -> Vec<(u64, u64)> {
    let channel_events = vec![(XID_EVENT, code); gpu.model.processes.len() * CHANNELS_PER_PROCESS];
    // nvml.h: `eventData` is 0 for every type but `XID_EVENT`.
    let unavailable = (UNAVAILABLE_EVENT, 0);
    match code {
        DOUBLE_BIT_ECC_XID => vec![(DOUBLE_BIT_ECC_EVENT, 0), (XID_EVENT, code)],
        FALLEN_OFF_BUS_XID => [vec![unavailable], channel_events].concat(),
        GSP_TIMEOUT_XID => vec![unavailable],
        GSP_ERROR_XID => channel_events,
        INITIALIZATION_ERROR_XID => Vec::new(),
        RECOVERY_ACTION_XID => vec![(RECOVERY_ACTION_EVENT, 0)],
        _ => vec![(XID_EVENT, code)],
    }
}

impl EventSet {
    fn fill_queue(&mut self) -> NvmlResult {
        let Some(handle) = self.handle else { return Ok(()) };
        let gpu = load_gpu_state(handle)?;
        // The real wait takes no driver lock, so a `Hang` fault on `*` does not block it.
        if gpu.faults.get("nvmlEventSetWait_v2") == Some(&NvmlFault::Hang) {
            std::thread::sleep(HANG_POLL_INTERVAL);
            return self.fill_queue();
        }
        if let Some(NvmlFault::Code(code)) =
            gpu.faults.get("nvmlEventSetWait_v2").or(gpu.faults.get("*"))
        {
            return Err(*code);
        }
        let new_events = gpu
            .model
            .xids
            .iter()
            .skip(self.queued_xid_count)
            .flat_map(|code| build_xid_events(*code, &gpu));
        let registered_events =
            new_events.filter(|(event_type, _)| event_type & self.event_types != 0);
        self.queue.extend(
            registered_events.map(|(event_type, data)| (event_type, data, gpu.xid_instance)),
        );
        self.queued_xid_count = gpu.model.xids.len();
        Ok(())
    }
}

device_calls! { call;
    nvmlDeviceGetSupportedEventTypes(types: &mut u64) { *types = call.driver.release.event_types }
    nvmlDeviceRegisterEvents(types: u64, set: &mut EventSet) {
        if types & !call.driver.release.event_types != 0 {
            return Err(NOT_SUPPORTED);
        }
        set.handle = Some(call.handle);
        set.event_types = types;
        set.queued_xid_count = call.gpu.model.xids.len();
    }
}

system_calls! {
    nvmlEventSetCreate(set: &mut *mut EventSet) {
        open_driver("nvmlEventSetCreate")?;
        let _descriptor = File::create(get_state_path("device")).unwrap();
        *set = Box::into_raw(Box::new(EventSet { _descriptor, handle: None, event_types: 0, queued_xid_count: 0, queue: VecDeque::new() }));
    }
    nvmlEventSetFree(set: Box<EventSet>) {
        drop(set)
    }
    nvmlEventSetWait_v2(set: &mut EventSet, event: &mut sys::nvmlEventData_t, timeout_ms: u32) {
        let mut remaining = Duration::from_millis(timeout_ms.into());
        // The state file has no change notification, so poll it.
        while set.queue.is_empty() && !remaining.is_zero() {
            let interval = remaining.min(Duration::from_millis((timeout_ms / 3 + 1).into()));
            // nvml.h: the wait can return before its timeout when an interrupt arrives.
            nix::poll::poll(&mut [], interval.as_millis() as u16).or(Err(TIMEOUT))?;
            remaining -= interval;
            set.fill_queue()?;
        }
        let (event_type, data, instance_id) = set.queue.pop_front().ok_or(TIMEOUT)?;
        event.eventType = event_type;
        event.eventData = data;
        event.gpuInstanceId = instance_id.unwrap_or(u32::MAX);
    }
}
