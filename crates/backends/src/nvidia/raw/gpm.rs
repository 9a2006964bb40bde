//! GPM samples that keep their NVML session open, so that they can be stored between polls.

use std::ptr::null_mut;

use nvml_wrapper::error::nvml_try;
use nvml_wrapper_sys::bindings as sys;

use super::{NvmlHandle, Result, call, create_zeroed};

pub(crate) struct GpmSample {
    handle: NvmlHandle,
    buffer: sys::nvmlGpmSample_t,
}

// SAFETY: NVML is thread-safe, and the buffer has one owner.
unsafe impl Send for GpmSample {}

impl GpmSample {
    /// Samples the whole GPU, or one GPU instance.
    pub(crate) fn take_sample(handle: &NvmlHandle, instance_id: Option<u32>) -> Result<Self> {
        let mut buffer = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(handle, nvmlGpmSampleAlloc(&mut buffer)) }?;
        let sample = Self { handle: handle.clone(), buffer };
        // SAFETY: the handle and the buffer are both live.
        unsafe {
            match instance_id {
                None => call!(handle, nvmlGpmSampleGet(handle.device, buffer)),
                Some(id) => call!(handle, nvmlGpmMigSampleGet(handle.device, id, buffer)),
            }
        }?;
        Ok(sample)
    }

    /// Computes the metrics `ids` over the interval from `previous_sample` to this sample.
    pub(crate) fn compute_metrics_since(
        &self,
        previous_sample: &Self,
        ids: impl Iterator<Item = u32>,
    ) -> Result<Vec<Option<f64>>> {
        // The array grew from 210 to 477 entries without a version change, so over-allocate.
        let mut query_buffer = vec![create_zeroed::<sys::nvmlGpmMetricsGet_t>(); 4];
        let query = &mut query_buffer[0];
        query.version = sys::NVML_GPM_METRICS_GET_VERSION;
        query.sample1 = previous_sample.buffer;
        query.sample2 = self.buffer;
        for (metric, id) in query.metrics.iter_mut().zip(ids) {
            metric.metricId = id;
            query.numMetrics += 1;
        }
        let metric_count = query.numMetrics as usize;
        // SAFETY: both buffers are live, and `numMetrics` is within the array.
        unsafe { call!(self.handle, nvmlGpmMetricsGet(query_buffer.as_mut_ptr())) }?;
        Ok(query_buffer[0].metrics[..metric_count]
            .iter()
            .map(|metric| nvml_try(metric.nvmlReturn).ok().map(|()| metric.value))
            .collect())
    }
}

impl Drop for GpmSample {
    fn drop(&mut self) {
        // SAFETY: the buffer is live, and is not used again.
        let _ = unsafe { call!(self.handle, nvmlGpmSampleFree(self.buffer)) };
    }
}
