//! Lists the processes on a GPU. The `nvml-wrapper` equivalents make two calls each, and fail if a
//! process starts between them.

use nvml_wrapper_sys::bindings as sys;

use super::{NvmlHandle, Result, call, query_list};

#[derive(Clone, Copy)]
pub(crate) enum ProcessKind {
    Compute,
    Graphics,
    Mps,
}

impl NvmlHandle {
    pub(crate) fn list_processes(&self, kind: ProcessKind) -> Result<Vec<sys::nvmlProcessInfo_t>> {
        use ProcessKind::*;
        let library = self.nvml.lib();
        // Early 535 drivers use a larger entry in the version 3 lists, a change that was later
        // reverted.
        let has_long_entries = library.nvmlDeviceGetConfComputeMemSizeInfo.is_ok()
            && library.nvmlDeviceGetRunningProcessDetailList.is_err();
        let has_v3 = library.nvmlDeviceGetComputeRunningProcesses_v3.is_ok() && !has_long_entries;
        let gpu = self.device;
        // SAFETY: `query_list` passes an array with at least `count` elements.
        query_list(|count, infos| unsafe {
            match (kind, has_v3) {
                (Compute, true) => {
                    call!(self, nvmlDeviceGetComputeRunningProcesses_v3(gpu, count, infos))
                }
                (Compute, false) => {
                    call!(self, nvmlDeviceGetComputeRunningProcesses_v2(gpu, count, infos))
                }
                (Graphics, true) => {
                    call!(self, nvmlDeviceGetGraphicsRunningProcesses_v3(gpu, count, infos))
                }
                (Graphics, false) => {
                    call!(self, nvmlDeviceGetGraphicsRunningProcesses_v2(gpu, count, infos))
                }
                (Mps, true) => {
                    call!(self, nvmlDeviceGetMPSComputeRunningProcesses_v3(gpu, count, infos))
                }
                (Mps, false) => {
                    call!(self, nvmlDeviceGetMPSComputeRunningProcesses_v2(gpu, count, infos))
                }
            }
        })
    }
}
