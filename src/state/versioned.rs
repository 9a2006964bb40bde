//! The JSON encoding of the usage, job, hold and request files: an object with a `version` key.

use std::{fs, io, path::Path};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::ignore_not_found;

/// The current format. A file with no `version` key has the same fields as version 1.
const FORMAT_VERSION: u64 = 1;

/// Encodes `contents`, which must serialize as an object, with the current version.
pub(crate) fn encode_versioned(contents: &impl Serialize) -> io::Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Versioned<T> {
        version: u64,
        #[serde(flatten)]
        contents: T,
    }
    Ok(serde_json::to_vec(&Versioned { version: FORMAT_VERSION, contents })?)
}

/// Reads the file at `path`. Returns `None` only if it does not exist (invariant 13). The error for
/// a corrupt file or an unsupported version has the kind `InvalidData`.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let add_path = |error: io::Error| {
        io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
    };
    let Some(json) = ignore_not_found(fs::read(path)).map_err(add_path)? else { return Ok(None) };
    decode_versioned(&json).map(Some).map_err(|error| {
        let message = format!("cannot parse {}: {error}", path.display());
        io::Error::new(io::ErrorKind::InvalidData, message)
    })
}

fn decode_versioned<T: DeserializeOwned>(json: &[u8]) -> anyhow::Result<T> {
    let mut fields: Map<String, Value> = serde_json::from_slice(json)?;
    let version = fields.remove("version").unwrap_or(FORMAT_VERSION.into());
    anyhow::ensure!(
        version == FORMAT_VERSION,
        "expected format version {FORMAT_VERSION}, found {version}"
    );
    Ok(serde_json::from_value(fields.into())?)
}

/// A file that cannot be read is logged and renamed, so that the next save does not replace it.
pub(crate) fn load_or_rename<T: Default + DeserializeOwned>(path: &Path, consequence: &str) -> T {
    let stored = read_versioned(path).unwrap_or_else(|error| {
        let backup_path = path.with_added_extension("unreadable");
        let backup = fs::rename(path, &backup_path).ok().and(backup_path.to_str());
        let name = path.file_name().unwrap_or_default().display();
        tracing::error!(%error, backup, "cannot read {name}, so {consequence}");
        None
    });
    stored.unwrap_or_default()
}
