//! The steps common to every call: state loading, logging and fault injection.

use std::{
    collections::BTreeMap,
    ffi::c_uint,
    fs::{self, File},
    io::Write,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::de::DeserializeOwned;

use crate::hardware::{DIRECTORY_VARIABLE, FakeDriverState, FakeGpuState, NvmlFault, NvmlFaults};

pub(crate) const UNINITIALIZED: u32 = 1;
pub(crate) const INVALID_ARGUMENT: u32 = 2;
pub(crate) const NOT_SUPPORTED: u32 = 3;
pub(crate) const NO_PERMISSION: u32 = 4;
pub(crate) const NOT_FOUND: u32 = 6;
pub(crate) const INSUFFICIENT_SIZE: u32 = 7;
pub(crate) const DRIVER_NOT_LOADED: u32 = 9;
pub(crate) const TIMEOUT: u32 = 10;
pub(crate) const VERSION_MISMATCH: u32 = 25;
pub(crate) const DEPRECATED: u32 = 26;

/// The interval at which a hung call checks whether its fault has been cleared.
pub(crate) const HANG_POLL_INTERVAL: Duration = Duration::from_millis(20);
const GPU_INDEX_MASK: usize = 0xffff;
const MIG_INDEX_SHIFT: u32 = 16;

pub(crate) type NvmlResult<T = ()> = Result<T, u32>;
type StateCache<T> = Mutex<BTreeMap<String, (Vec<u8>, Arc<T>)>>;

/// The driver's generation, with one open file for each `nvmlInit` that has not been shut down.
pub(crate) static SESSION: Mutex<(u32, Vec<File>)> = Mutex::new((0, Vec::new()));
pub(crate) static DRIVER_LOCK: Mutex<()> = Mutex::new(());
static DRIVER_CACHE: StateCache<FakeDriverState> = Mutex::new(BTreeMap::new());
static GPU_CACHE: StateCache<FakeGpuState> = Mutex::new(BTreeMap::new());

pub(crate) fn get_state_path(name: &str) -> PathBuf {
    PathBuf::from(
        std::env::var_os(DIRECTORY_VARIABLE)
            .expect("FAKE_NVML_DIR must be set to the state directory"),
    )
    .join(name)
}

pub(crate) fn append_log_line(file_name: &str, line: &str) {
    let mut file =
        File::options().append(true).create(true).open(get_state_path(file_name)).unwrap();
    file.write_all(format!("{line}\n").as_bytes()).unwrap();
}

fn load_state<T: DeserializeOwned>(cache: &StateCache<T>, name: &str) -> Arc<T> {
    // A finished test deletes its state directory, possibly while a call is still hung.
    let bytes = fs::read(get_state_path(name)).unwrap_or_else(|_| std::process::abort());
    let mut cache = cache.lock().unwrap();
    if cache.get(name).is_none_or(|(cached, _)| *cached != bytes) {
        let parsed = Arc::new(serde_json::from_slice(&bytes).unwrap());
        cache.insert(name.into(), (bytes, parsed));
    }
    cache[name].1.clone()
}

/// Frees the cached state. The statics of an unloaded library are never dropped, which would be
/// reported as a leak in the binary under test.
pub(crate) fn free_caches() {
    std::mem::take(&mut *DRIVER_CACHE.lock().unwrap());
    std::mem::take(&mut *GPU_CACHE.lock().unwrap());
}

/// Applies the fault configured for the call `name`, reloading the state while it is `Hang`.
/// Returns the state and the injected value, if any.
fn inject_faults<T>(
    name: &str,
    load: impl Fn() -> Arc<T>,
    get_faults: fn(&T) -> &NvmlFaults,
) -> NvmlResult<(Arc<T>, Option<u64>)> {
    loop {
        let state = load();
        match get_faults(&state).get(name).or(get_faults(&state).get("*")).copied() {
            None => return Ok((state, None)),
            Some(NvmlFault::Value(value)) => return Ok((state, Some(value))),
            Some(NvmlFault::Code(code)) => return Err(code),
            Some(NvmlFault::Hang) => std::thread::sleep(HANG_POLL_INTERVAL),
            Some(NvmlFault::DelayMs(delay_ms)) => {
                std::thread::sleep(Duration::from_millis(delay_ms));
                return Ok((load(), None));
            }
        }
    }
}

pub(crate) fn load_driver(name: &str) -> NvmlResult<Arc<FakeDriverState>> {
    let load = || load_state(&DRIVER_CACHE, "driver.json");
    if load().logs_calls {
        append_log_line("calls.log", name);
    }
    let (driver, _) = inject_faults(name, load, |driver| &driver.faults)?;
    if driver.is_loaded { Ok(driver) } else { Err(DRIVER_NOT_LOADED) }
}

pub(crate) fn open_driver(name: &str) -> NvmlResult<Arc<FakeDriverState>> {
    let driver = load_driver(name)?;
    let session = SESSION.lock().unwrap();
    if session.1.is_empty() || session.0 != driver.generation {
        Err(UNINITIALIZED)
    } else {
        Ok(driver)
    }
}

/// A device handle. The low 16 bits are the GPU index plus 1. The higher bits are the MIG device
/// index plus 1, or 0 for the GPU itself.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct FakeHandle(pub usize);

impl FakeHandle {
    pub(crate) fn new(index: u32, mig_index: Option<u32>) -> Self {
        Self(
            (index as usize + 1)
                | mig_index.map_or(0, |mig_index| mig_index as usize + 1) << MIG_INDEX_SHIFT,
        )
    }

    pub(crate) fn get_gpu_index(self) -> u32 {
        (self.0 & GPU_INDEX_MASK) as u32 - 1
    }
}

/// Loads a GPU's state without logging the call or injecting faults.
pub(crate) fn load_gpu_state(handle: FakeHandle) -> NvmlResult<Arc<FakeGpuState>> {
    let driver = load_state(&DRIVER_CACHE, "driver.json");
    if !driver.is_loaded || SESSION.lock().unwrap().0 != driver.generation {
        return Err(UNINITIALIZED);
    }
    let gpu_number =
        driver.gpu_numbers.get(handle.get_gpu_index() as usize).ok_or(INVALID_ARGUMENT)?;
    Ok(load_state(&GPU_CACHE, &format!("gpu-{gpu_number}.json")))
}

pub(crate) struct CallContext {
    pub(crate) driver: Arc<FakeDriverState>,
    pub(crate) gpu: Arc<FakeGpuState>,
    pub(crate) handle: FakeHandle,
    pub(crate) gpu_number: u32,
    pub(crate) mig_index: Option<usize>,
    injected_value: Option<u64>,
}

impl CallContext {
    pub(crate) fn begin_call(name: &str, handle: FakeHandle) -> NvmlResult<Self> {
        drop(DRIVER_LOCK.lock());
        let driver = open_driver(name)?;
        let gpu_number =
            *driver.gpu_numbers.get(handle.get_gpu_index() as usize).ok_or(INVALID_ARGUMENT)?;
        let (gpu, injected_value) = inject_faults(
            name,
            || load_state(&GPU_CACHE, &format!("gpu-{gpu_number}.json")),
            |gpu| &gpu.faults,
        )?;
        Ok(Self {
            driver,
            gpu,
            handle,
            gpu_number,
            mig_index: (handle.0 >> MIG_INDEX_SHIFT).checked_sub(1),
            injected_value,
        })
    }

    pub(crate) fn override_u64(&self, value: u64) -> u64 {
        self.injected_value.unwrap_or(value)
    }

    pub(crate) fn get_error_counter(&self, id: u32) -> u64 {
        if self.gpu.has_errors { id.into() } else { 0 }
    }

    pub(crate) fn get_nvlink_state(&self, link: u32) -> u64 {
        self.gpu.nvlink_states.get(&link).copied().unwrap_or(1)
    }

    pub(crate) fn override_u32(&self, value: u32) -> u32 {
        self.override_u64(value.into()) as u32
    }
}

pub(crate) fn get_return_code(call: impl FnOnce() -> NvmlResult) -> u32 {
    call().err().unwrap_or(0)
}

/// Exports functions whose first argument is a device handle.
macro_rules! device_calls {
    ($call:ident; $($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(handle: $crate::call::FakeHandle, $($argument: $type),*) -> u32 {
            $crate::call::get_return_code(|| {
                let $call = $crate::call::CallContext::begin_call(stringify!($name), handle)?;
                let _ = &$call;
                $body;
                Ok(())
            })
        }
    )*};
}
pub(crate) use device_calls;

macro_rules! system_calls {
    ($($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            $crate::call::get_return_code(|| {
                $body;
                Ok(())
            })
        }
    )*};
}
pub(crate) use system_calls;

/// A caller-allocated output buffer.
#[repr(transparent)]
pub(crate) struct OutputArray<T>(*mut T);

impl<T: Copy> OutputArray<T> {
    pub(crate) fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub(crate) fn as_mut_slice(&mut self, length: c_uint) -> &mut [T] {
        // SAFETY: NVML's contract makes the pointer valid for the length passed with it.
        unsafe { std::slice::from_raw_parts_mut(self.0, length as usize) }
    }

    pub(crate) fn write_items(mut self, count: &mut c_uint, items: &[T]) -> NvmlResult {
        if (std::mem::replace(count, items.len() as c_uint) as usize) < items.len() {
            return Err(INSUFFICIENT_SIZE);
        }
        if !items.is_empty() {
            self.as_mut_slice(*count).copy_from_slice(items);
        }
        Ok(())
    }
}

impl OutputArray<u8> {
    pub(crate) fn write_text(self, mut length: c_uint, text: impl AsRef<[u8]>) -> NvmlResult {
        self.write_items(&mut length, &[text.as_ref(), b"\0"].concat())
    }
}

pub(crate) fn write_c_string(field: &mut [std::ffi::c_char], text: &str) {
    for (character, byte) in field.iter_mut().zip(text.bytes().chain([0])) {
        *character = std::ffi::c_char::from_ne_bytes([byte]);
    }
}

pub(crate) fn check_version<T>(actual_version: u32, version: u32) -> NvmlResult {
    if actual_version == size_of::<T>() as u32 | version << 24 {
        Ok(())
    } else {
        Err(VERSION_MISMATCH)
    }
}
