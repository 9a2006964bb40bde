//! Makes NVML calls for one GPU, classifies their errors, and backs off from unsupported calls.

use std::{collections::HashMap, panic::Location};

use gpuwarden_device::{
    Error, ExponentialBackoff, Result, filter_16_bit_sentinel, filter_sentinel,
};
use nvml_wrapper::error::NvmlError;

use super::raw::NvmlHandle;

/// NVML return codes that `nvml-wrapper` has no variant for.
const ARGUMENT_VERSION_MISMATCH: u32 = 25;
pub(crate) const DEPRECATED: u32 = 26;
const GPU_NOT_FOUND: u32 = 28;

fn is_unsupported(error: &NvmlError) -> bool {
    use NvmlError as E;
    matches!(
        error,
        E::NotSupported
            | E::FunctionNotFound
            | E::FailedToLoadSymbol(_)
            | E::VgpuEccNotSupported
            | E::UnexpectedVariant(ARGUMENT_VERSION_MISMATCH | DEPRECATED)
    )
}

/// Whether `error` means that the driver rejects the call, as opposed to a transient failure.
pub(crate) fn is_rejection(error: &NvmlError) -> bool {
    is_unsupported(error)
        || matches!(error, NvmlError::NoPermission | NvmlError::InvalidArg | NvmlError::NotFound)
}

pub(crate) fn convert_error(error: NvmlError) -> Error {
    use NvmlError as E;
    match error {
        error if is_unsupported(&error) => Error::Unsupported,
        E::NoPermission => Error::PermissionDenied,
        E::GpuLost | E::UnexpectedVariant(GPU_NOT_FOUND) => Error::Lost,
        E::ResetRequired => Error::ResetRequired,
        E::Uninitialized | E::DriverNotLoaded | E::LibRmVersionMismatch => {
            Error::DriverUnavailable(error.to_string())
        }
        E::UnexpectedVariant(code) => Error::Other(format!("NVML returned code {code}")),
        error => Error::Other(error.to_string()),
    }
}

/// The key of the support cache: a source location and its argument, or a field ID and its scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum CallSite {
    Call(&'static Location<'static>, u32),
    Field(u32, u32),
}

/// The major and minor components of a version such as 580.82.07.
pub(crate) type DriverVersion = (u32, u32);

fn parse_driver_version(text: &str) -> DriverVersion {
    let mut components = text.split('.').map(|number| number.parse().unwrap_or(0));
    (components.next().unwrap_or(0), components.next().unwrap_or(0))
}

/// The maximum back-off of an unsupported call, which is retried after 1, 2, 4, ... rounds.
const MAX_BACKOFF_ROUNDS: u64 = 64;

#[derive(Clone, Copy, PartialEq)]
enum CallSupport {
    /// The call has succeeded, so a later "not supported" result counts as an error.
    Supported,
    /// The call succeeded before the GPU's mode changed.
    PreviouslySupported,
    Unsupported {
        retry_in_round: u64,
        delays: ExponentialBackoff,
    },
}

pub(crate) struct NvmlCaller {
    pub(crate) handle: NvmlHandle,
    pub(crate) driver_version: DriverVersion,
    support_by_site: HashMap<CallSite, CallSupport>,
    /// Counts the reads of `ReadingGroup::Modes`.
    round: u64,
    /// While true, call sites that have already succeeded are skipped.
    is_probing: bool,
    /// Once set, all calls are skipped until `finish_batch`.
    fatal_error: Option<Error>,
    last_error: Option<Error>,
    pub(crate) error_count: u64,
}

impl NvmlCaller {
    pub(crate) fn new(handle: NvmlHandle) -> Self {
        let mut caller = Self {
            driver_version: (0, 0),
            handle,
            support_by_site: HashMap::new(),
            round: 0,
            is_probing: false,
            fatal_error: None,
            last_error: None,
            error_count: 0,
        };
        if let Some(text) = caller.query_value(|gpu| gpu.nvml.sys_driver_version()) {
            caller.driver_version = parse_driver_version(&text);
        }
        caller
    }

    /// Invokes `call`, unless this call site is in back-off after an unsupported result.
    #[track_caller]
    pub(crate) fn query_value<T>(
        &mut self,
        call: impl FnOnce(&NvmlHandle) -> std::result::Result<T, NvmlError>,
    ) -> Option<T> {
        self.query_with_argument(0, call)
    }

    /// Like `query_value`, for a call site whose support depends on `argument`.
    #[track_caller]
    pub(crate) fn query_with_argument<T>(
        &mut self,
        argument: u32,
        call: impl FnOnce(&NvmlHandle) -> std::result::Result<T, NvmlError>,
    ) -> Option<T> {
        let site = CallSite::Call(Location::caller(), argument);
        if !self.should_call(site) {
            return None;
        }
        let result = call(&self.handle);
        self.record_result(site, result)
    }

    /// Like `query_with_argument`, for an integer that may be 16 bits wide in the firmware. Returns
    /// `None` for a sentinel.
    #[track_caller]
    pub(crate) fn query_integer<T: Copy + Into<u64>>(
        &mut self,
        argument: u32,
        call: impl FnOnce(&NvmlHandle) -> std::result::Result<T, NvmlError>,
    ) -> Option<T> {
        self.query_with_argument(argument, call).and_then(filter_16_bit_sentinel)
    }

    /// Like `query_value`, for a power in milliwatts. Returns `None` for a sentinel.
    #[track_caller]
    pub(crate) fn query_milliwatts(
        &mut self,
        call: impl FnOnce(&NvmlHandle) -> std::result::Result<u32, NvmlError>,
    ) -> Option<u32> {
        self.query_value(call).and_then(filter_sentinel)
    }

    /// Returns `None` if any call in `read` fails. An unsupported call does not count as a failure.
    pub(crate) fn try_read<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let initial_error_count = self.error_count;
        let result = read(self);
        (self.error_count == initial_error_count).then_some(result)
    }

    pub(crate) fn should_call(&self, site: CallSite) -> bool {
        self.fatal_error.is_none()
            && match self.support_by_site.get(&site) {
                None => true,
                Some(CallSupport::Supported | CallSupport::PreviouslySupported) => !self.is_probing,
                Some(CallSupport::Unsupported { retry_in_round, .. }) => {
                    self.round >= *retry_in_round
                }
            }
    }

    pub(crate) fn advance_round(&mut self) {
        self.round += 1;
    }

    /// Makes only the calls in `read` that have never succeeded, and returns whether any succeeds
    /// now.
    pub(crate) fn probe_support(&mut self, read: impl FnOnce(&mut Self)) -> bool {
        let count_supported = |caller: &Self| {
            caller
                .support_by_site
                .values()
                .filter(|support| **support == CallSupport::Supported)
                .count()
        };
        let initial_count = count_supported(self);
        self.is_probing = true;
        read(self);
        self.is_probing = false;
        count_supported(self) > initial_count
    }

    pub(crate) fn record_result<T>(
        &mut self,
        site: CallSite,
        result: std::result::Result<T, NvmlError>,
    ) -> Option<T> {
        let support = self.support_by_site.get(&site).copied();
        let has_succeeded = support == Some(CallSupport::Supported);
        let error = match result {
            Ok(value) => {
                self.support_by_site.insert(site, CallSupport::Supported);
                return Some(value);
            }
            Err(NvmlError::NotFound | NvmlError::NoData) => return None,
            // Older drivers return this for an unknown sensor, field or clock domain.
            Err(NvmlError::InvalidArg) if !has_succeeded => Error::Unsupported,
            Err(error) => convert_error(error),
        };
        match error {
            Error::Unsupported | Error::PermissionDenied if !has_succeeded => {
                let mut delays = match support {
                    Some(CallSupport::Unsupported { delays, .. }) => delays,
                    _ => ExponentialBackoff::default(),
                };
                let retry_in_round =
                    self.round + u64::from(delays.record_failure(2)).min(MAX_BACKOFF_ROUNDS) + 1;
                self.support_by_site
                    .insert(site, CallSupport::Unsupported { retry_in_round, delays });
            }
            error => {
                tracing::debug!(?site, %error, "NVML call failed");
                self.error_count += 1;
                let stored_error =
                    if error.is_fatal() { &mut self.fatal_error } else { &mut self.last_error };
                *stored_error = Some(error);
            }
        }
        None
    }

    /// Ends a batch of calls. Fails only if one of them had a fatal error.
    pub(crate) fn finish_batch(&mut self) -> Result<()> {
        self.last_error = None;
        self.fatal_error.take().map_or(Ok(()), Err)
    }

    /// Ends a batch of calls. Fails if any of them failed.
    pub(crate) fn finish_strict_batch(&mut self) -> Result<()> {
        let error = self.last_error.take();
        self.finish_batch().and(error.map_or(Ok(()), Err))
    }

    /// Returns the most recent error in the current batch.
    pub(crate) fn get_last_error(&self) -> Option<Error> {
        self.fatal_error.clone().or(self.last_error.clone())
    }

    /// Call when the GPU's mode changes, since the set of supported calls depends on it.
    pub(crate) fn reset_support_cache(&mut self) {
        self.support_by_site
            .retain(|_, support| !matches!(support, CallSupport::Unsupported { .. }));
        self.support_by_site
            .values_mut()
            .for_each(|support| *support = CallSupport::PreviouslySupported);
    }
}
