//! What operators tell all workers, and what workers tell of themselves.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::message::{MessageId, Result};
use crate::store::{Edit, FOR_GOOD, SharedStore};

const ORDERS: &str = "orders";
const WORKERS: &str = "worker/";

/// How often a worker tells that it is alive. It is forgotten after missing two.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(2);

/// How many heartbeats a worker's history covers.
pub(crate) const HISTORY: usize = 90;

/// One entry, so that following them costs a worker one read.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Orders {
    pub paused: BTreeSet<String>,
    /// A worker stops when this changes.
    pub stops: u64,
    /// Changes with the recurring messages in the store.
    pub schedules: u64,
}

impl Orders {
    pub async fn read(store: &SharedStore) -> Result<Self> {
        store.get(ORDERS).await.map(Option::unwrap_or_default)
    }

    pub async fn give(store: &SharedStore, change: impl Fn(&mut Self) + Send + 'static) -> Result<()> {
        let give = move |_, orders: Option<Self>| {
            let mut orders = orders.unwrap_or_default();
            change(&mut orders);
            (Edit::Put(orders, FOR_GOOD), ())
        };
        store.update(ORDERS, give).await
    }
}

/// A running worker, as it last described itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkerInfo {
    /// Unique to this run of this worker.
    pub id: MessageId,
    /// The name of its machine.
    pub host: String,
    /// The id of its process.
    pub pid: u32,
    /// What it consumes.
    pub transports: Vec<String>,
    /// How many messages it may run at once.
    pub concurrency: usize,
    /// When it started.
    pub started_at: Timestamp,
    /// When it gave this description.
    pub seen_at: Timestamp,
    /// How many messages it was running.
    pub running: usize,
    /// How many it has handled.
    pub handled: u64,
    /// How many attempts have failed.
    pub failed: u64,
    /// For each transport, how many it handled and failed in each heartbeat of the last minutes, oldest first.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) history: BTreeMap<String, VecDeque<[u64; 2]>>,
}

impl WorkerInfo {
    pub(crate) async fn all(store: &SharedStore) -> Result<Vec<Self>> {
        store.scan(WORKERS).await
    }

    pub(crate) async fn announce(&self, store: &SharedStore) -> Result<()> {
        store.put(&format!("{WORKERS}{}", self.id), self, HEARTBEAT * 3).await
    }

    pub(crate) async fn withdraw(&self, store: &SharedStore) -> Result<()> {
        store.remove(&format!("{WORKERS}{}", self.id)).await
    }
}
