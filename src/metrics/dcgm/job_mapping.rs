//! Reads dcgm-exporter's job mapping directory, which a site's prolog maintains.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use crate::{config::read_text, state::list_entries};

/// Bounds the series that one file can add.
const MAX_JOBS_PER_FILE: usize = 64;

/// Job IDs by file name, which is `<gpu>` or `<gpu>.<GPU_I_ID>`.
pub(crate) type JobMapping = BTreeMap<String, BTreeSet<String>>;

/// Each file has one job on each line. One that cannot be read has no jobs.
pub(crate) fn read_job_mapping(directory: &Path) -> JobMapping {
    let read_entry = |path: &Path| {
        let name = path.file_name()?.to_str()?;
        let is_entity = name.split('.').all(|part| part.parse::<u32>().is_ok()) && path.is_file();
        let text = is_entity.then(|| read_text(path).ok())??;
        let job_ids = text.lines().map(str::trim).filter(|line| !line.is_empty());
        Some((name.into(), job_ids.take(MAX_JOBS_PER_FILE).map(String::from).collect()))
    };
    list_entries(directory).unwrap_or_default().iter().filter_map(|path| read_entry(path)).collect()
}
