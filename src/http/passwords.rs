//! Verifies bcrypt passwords, and limits the CPU time that clients can consume this way.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
    sync::{Arc, LazyLock, Weak},
    time::Instant,
};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tokio::sync::Mutex as AsyncMutex;

const MIN_BCRYPT_COST: u32 = 4;
/// One verification at this cost takes about 15 s, and each increment doubles the time.
const MAX_BCRYPT_COST: u32 = 18;
/// After a failed verification, the next one is delayed by this multiple of its duration.
const FAILURE_DELAY_FACTOR: u32 = 9;
const MAX_CACHE_ENTRIES: usize = 1024;

/// Serializes verifications, also across config reloads.
static VERIFICATION_LOCK: LazyLock<Arc<AsyncMutex<()>>> = LazyLock::new(Arc::default);

type CredentialDigest = Vec<u8>;

#[derive(Default)]
pub(crate) struct PasswordVerifier {
    hashes: BTreeMap<String, String>,
    /// Separate from `invalid_cache`, so that a flood of invalid logins cannot evict a valid one.
    valid_cache: Mutex<HashSet<CredentialDigest>>,
    invalid_cache: Mutex<HashSet<CredentialDigest>>,
    /// Limits each IP address to one waiter on `VERIFICATION_LOCK`, regardless of its connection
    /// count.
    client_locks: Mutex<HashMap<IpAddr, Weak<AsyncMutex<()>>>>,
}

impl PasswordVerifier {
    pub(crate) fn new(hashes: BTreeMap<String, String>) -> anyhow::Result<Self> {
        for (user, hash) in &hashes {
            let parts = hash.parse::<bcrypt::HashParts>().ok();
            let cost = parts
                .with_context(|| format!("the password of {user:?} is not a bcrypt hash"))?
                .get_cost();
            ensure!(
                (MIN_BCRYPT_COST..=MAX_BCRYPT_COST).contains(&cost),
                "the password of {user:?} has bcrypt cost {cost}; it must be from {MIN_BCRYPT_COST} to {MAX_BCRYPT_COST}"
            );
        }
        Ok(Self { hashes, ..Self::default() })
    }

    pub(crate) fn is_disabled(&self) -> bool {
        self.hashes.is_empty()
    }

    pub(crate) async fn verify_credentials(
        &self,
        client_address: IpAddr,
        user: &str,
        password: &str,
    ) -> bool {
        let digest = aws_lc_rs::digest::digest(
            &aws_lc_rs::digest::SHA256,
            format!("{user}:{password}").as_bytes(),
        )
        .as_ref()
        .to_vec();
        if let Some(is_valid) = self.get_cached_result(&digest) {
            return is_valid;
        }
        let _client_guard = self.get_client_lock(client_address).lock_owned().await;
        if let Some(is_valid) = self.get_cached_result(&digest) {
            return is_valid;
        }
        let verification_guard = VERIFICATION_LOCK.clone().lock_owned().await;
        // Verify a hash for an unknown user too, so that timing does not reveal which users exist.
        let is_known_user = self.hashes.contains_key(user);
        let hash =
            self.hashes.get(user).or(self.hashes.values().next()).cloned().unwrap_or_default();
        let password = password.to_owned();
        let (sender, receiver) = tokio::sync::oneshot::channel();
        // The task owns the lock guard, so a client cannot skip the delay by disconnecting.
        tokio::task::spawn_blocking(move || {
            let start_time = Instant::now();
            let is_valid = bcrypt::verify(password, &hash).unwrap_or(false) && is_known_user;
            if sender.send(is_valid).is_err() || !is_valid {
                std::thread::sleep(start_time.elapsed() * FAILURE_DELAY_FACTOR);
            }
            drop(verification_guard);
        });
        let is_valid = receiver.await.unwrap_or(false);
        let mut cache = if is_valid { self.valid_cache.lock() } else { self.invalid_cache.lock() };
        if cache.len() >= MAX_CACHE_ENTRIES {
            cache.clear();
        }
        cache.insert(digest);
        is_valid
    }

    fn get_cached_result(&self, digest: &CredentialDigest) -> Option<bool> {
        self.valid_cache
            .lock()
            .contains(digest)
            .then_some(true)
            .or_else(|| self.invalid_cache.lock().contains(digest).then_some(false))
    }

    fn get_client_lock(&self, address: IpAddr) -> Arc<AsyncMutex<()>> {
        let mut client_locks = self.client_locks.lock();
        client_locks.retain(|_, client_lock| client_lock.strong_count() > 0);
        let client_lock = client_locks.get(&address).and_then(Weak::upgrade).unwrap_or_default();
        client_locks.insert(address, Arc::downgrade(&client_lock));
        client_lock
    }
}
