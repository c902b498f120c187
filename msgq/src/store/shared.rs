//! A store as the rest of msgq uses it: typed, versioned, and called on the I/O thread.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::update::{Edit, Updater};
use super::{Change, Store};
use crate::message::{BackendError, Error, Result};
use crate::transport::{AnyConnection, BackendResult, Io};

const VERSION: u32 = 1;

#[derive(Clone)]
pub(crate) struct SharedStore {
    pub backend: Arc<dyn Store>,
    pub io: Io,
    updater: Arc<Updater>,
    /// Reads never wait for a write, which may be waiting for the reader's own transaction.
    reader: Arc<Updater>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    v: u32,
    state: T,
}

impl SharedStore {
    pub fn new(backend: Arc<dyn Store>, io: Io) -> Self {
        Self { updater: Updater::new(&backend), reader: Updater::new(&backend), backend, io }
    }

    /// The same store, with updates that do not wait in line with this one's.
    pub fn apart(&self) -> Self {
        Self::new(Arc::clone(&self.backend), self.io.clone())
    }

    /// Shows `edit` the store's time and the key's value, and stores what it makes of them.
    ///
    /// `edit` runs again if another process got in between. Concurrent updates share one commit, and
    /// one that has begun goes on even if its caller is cancelled.
    pub async fn update<T, R>(
        &self,
        key: &str,
        edit: impl FnMut(Timestamp, Option<T>) -> (Edit<T>, R) + Send + 'static,
    ) -> Result<R>
    where
        T: Serialize + DeserializeOwned,
        R: Send + 'static,
    {
        self.updater.update(&self.io, key, edit).await.map_err(failed)
    }

    /// The store's time, and the key's value.
    pub async fn read<T: Serialize + DeserializeOwned + Send + 'static>(
        &self,
        key: &str,
    ) -> Result<(Timestamp, Option<T>)> {
        self.reader.update(&self.io, key, |now, value| (Edit::Keep, (now, value))).await.map_err(failed)
    }

    pub async fn get<T: Serialize + DeserializeOwned + Send + 'static>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.read(key).await?.1)
    }

    pub async fn put(&self, key: &str, value: impl Serialize, lifetime: Duration) -> Result<()> {
        let value = serde_json::to_value(value).map_err(Error::other)?;
        self.update(key, move |_, _| (Edit::Put(value.clone(), lifetime), ())).await
    }

    pub async fn remove(&self, key: &str) -> Result<()> {
        self.update(key, |_, _: Option<serde_json::Value>| (Edit::Remove, ())).await
    }

    /// The values whose keys start with `prefix`.
    pub async fn scan<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<T>> {
        let (backend, first, last) = (Arc::clone(&self.backend), prefix.to_owned(), format!("{prefix}{}", char::MAX));
        let entries = self.io.call(async move { backend.range(&first, &last).await }).await;
        entries.and_then(|entries| entries.iter().map(|(_, text)| decode(text)).collect()).map_err(failed)
    }

    /// Adds an entry in the application's transaction, and tells whether its key was free.
    pub async fn add_in(
        &self,
        connection: &mut AnyConnection,
        key: String,
        value: impl Serialize,
        lifetime: Duration,
    ) -> Result<bool> {
        let change = Change { key, expected: None, value: encode(value).map_err(failed)?, lifetime };
        self.backend.compare_and_set_in(connection, &change).await.map_err(failed)
    }
}

/// Stands for users' text in a key: short, safe on every backend, and no message content.
pub(crate) fn digest(parts: &[&str]) -> String {
    let add = |hash: Sha256, part: &&str| hash.chain_update((part.len() as u64).to_le_bytes()).chain_update(part);
    BASE64_URL_SAFE_NO_PAD.encode(&parts.iter().fold(Sha256::new(), add).finalize()[..18])
}

pub(crate) fn encode(state: impl Serialize) -> BackendResult<String> {
    serde_json::to_string(&Versioned { v: VERSION, state }).map_err(BackendError::refused)
}

pub(crate) fn decode<T: DeserializeOwned>(text: &str) -> BackendResult<T> {
    let known = serde_json::from_str::<Versioned<T>>(text).ok().filter(|entry| entry.v == VERSION);
    known.map(|entry| entry.state).ok_or_else(|| {
        let is_newer = serde_json::from_str::<Versioned<IgnoredAny>>(text).is_ok_and(|entry| entry.v > VERSION);
        BackendError::misconfigured(if is_newer { "an entry is from a newer msgq" } else { "an entry is damaged" })
    })
}

fn failed(source: BackendError) -> Error {
    Error::Backend { transport: "store".into(), source }
}
