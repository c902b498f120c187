//! The contract for shared state: where workers agree on ticks, keys, limits and pauses.

mod shared;
mod update;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
pub(crate) use shared::{SharedStore, decode, digest, encode};
pub(crate) use update::Edit;

use crate::transport::{AnyConnection, BackendError, BackendResult, Transport};

/// A lifetime with no end.
pub(crate) const FOR_GOOD: Duration = Duration::MAX;

/// How soon a message asks again when the store does not answer.
pub(crate) const AFTER_OUTAGE: Duration = Duration::from_secs(1);

/// What to do when there is no store.
pub(crate) const NO_STORE: &str =
    "needs a store, where workers agree; declare a SQL or Redis transport, or set `store: 'sqlite://var/msgq.db'`";

/// Text under keys, with atomic updates. An expired entry is absent, by the backend's clock.
#[async_trait]
pub(crate) trait Store: Send + Sync + 'static {
    /// The backend's time, and the value of each key.
    async fn get(&self, keys: &[String]) -> BackendResult<(Timestamp, Vec<Option<String>>)>;

    /// The entries whose keys are from `first` to `last`, in byte order.
    async fn range(&self, first: &str, last: &str) -> BackendResult<Vec<(String, String)>>;

    /// Applies each change whose key holds what it expects, and tells which did. The keys are distinct and sorted.
    async fn compare_and_set(&self, changes: &[Change]) -> BackendResult<Vec<bool>>;

    /// The same for one change, in the application's transaction.
    async fn compare_and_set_in(&self, _connection: &mut AnyConnection, _change: &Change) -> BackendResult<bool> {
        Err(outside_transaction())
    }

    /// A queue on the same backend, for a schedule's ticks.
    fn queue(&self, name: &str) -> Arc<dyn Transport>;
}

pub(crate) struct Change {
    pub key: String,
    /// `None` expects the key to be absent.
    pub expected: Option<String>,
    pub value: String,
    /// Zero removes the entry.
    pub lifetime: Duration,
}

pub(crate) fn outside_transaction() -> BackendError {
    BackendError::misconfigured("a unique message can join a transaction only in the store's database; set `store`")
}
