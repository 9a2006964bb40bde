//! A response body that is encoded, and compressed, at most once for each change of the snapshot.

use std::sync::{Arc, Weak};

use axum::body::Bytes;
use flate2::{Compress, Compression, FlushCompress};
use parking_lot::Mutex;

/// The limit on outdated bodies in memory. Each stalled client retains one version of the body.
const MAX_STALLED_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct BodyCache {
    /// The uncompressed bodies of earlier versions that are still being sent.
    in_flight_bodies: Mutex<Vec<Weak<Vec<u8>>>>,
    entry: Mutex<Option<CacheEntry>>,
    /// Reused, since allocating its tables costs as much as compressing one body.
    compressor: Mutex<Option<Compress>>,
}

struct CacheEntry {
    version: u64,
    plain_body: Arc<Vec<u8>>,
    gzip_body: Option<Bytes>,
}

struct SharedBody(Arc<Vec<u8>>);

impl AsRef<[u8]> for SharedBody {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl BodyCache {
    /// Returns the body for `version`, and calls `encode` on a cache miss. Returns `None` for an
    /// uncompressed body while `MAX_STALLED_BYTES` is exceeded. Gzip bodies are small, and exempt.
    pub(crate) fn get_or_encode_body(
        &self,
        version: u64,
        use_gzip: bool,
        encode: impl FnOnce() -> Vec<u8>,
    ) -> Option<Bytes> {
        let mut entry = self.entry.lock();
        let mut in_flight_bodies = self.in_flight_bodies.lock();
        in_flight_bodies.extend(
            entry
                .take_if(|entry| entry.version != version)
                .map(|old_entry| Arc::downgrade(&old_entry.plain_body)),
        );
        in_flight_bodies.retain(|body| body.strong_count() > 0);
        let entry = entry.get_or_insert_with(|| CacheEntry {
            version,
            plain_body: encode().into(),
            gzip_body: None,
        });
        if use_gzip {
            return Some(
                entry
                    .gzip_body
                    .get_or_insert_with(|| self.compress_body(&entry.plain_body))
                    .clone(),
            );
        }
        let stalled_bytes: usize =
            in_flight_bodies.iter().filter_map(Weak::upgrade).map(|body| body.len()).sum();
        (stalled_bytes <= MAX_STALLED_BYTES)
            .then(|| Bytes::from_owner(SharedBody(entry.plain_body.clone())))
    }

    fn compress_body(&self, plain_body: &[u8]) -> Bytes {
        const WINDOW_BITS: u8 = 15;
        let mut compressor = self.compressor.lock();
        let compressor =
            compressor.get_or_insert_with(|| Compress::new_gzip(Compression::fast(), WINDOW_BITS));
        compressor.reset();
        // In the worst case, deflate encodes a byte in nine bits.
        let mut gzip_body = Vec::with_capacity(plain_body.len() + plain_body.len() / 8 + 1024);
        compressor
            .compress_vec(plain_body, &mut gzip_body, FlushCompress::Finish)
            .expect("the compressor was just reset");
        gzip_body.into_boxed_slice().into()
    }
}
