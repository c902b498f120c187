//! What a process's workers tell whoever measures them.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Source;

/// One attempt that has ended, or a message that is parked without one.
pub(crate) struct Observation<'a> {
    pub source: &'a Source,
    /// The name of its type, unless it could not be read.
    pub message: Option<&'static str>,
    /// From its due time to its start, where the backend tells.
    pub waited: Option<Duration>,
    pub took: Option<Duration>,
    pub is_handled: bool,
    pub has_failed: bool,
    pub will_retry: bool,
}

pub(crate) trait Observer: std::any::Any + Send + Sync {
    fn observe(&self, observation: Observation<'_>);
}

#[derive(Default)]
pub(crate) struct Observers {
    pub observer: OnceLock<Arc<dyn Observer>>,
    /// What each worker consumes, and when it stops.
    workers: Mutex<Vec<(Vec<Arc<Source>>, CancellationToken)>>,
}

impl Observers {
    pub(super) fn note_abandoned(&self, source: &Source) {
        if let Some(observer) = self.observer.get() {
            let (message, waited, took) = (None, None, None);
            observer.observe(Observation {
                source,
                message,
                waited,
                took,
                is_handled: false,
                has_failed: true,
                will_retry: false,
            });
        }
    }

    pub(super) fn add_worker(&self, sources: Vec<Arc<Source>>, stopping: CancellationToken) {
        let mut workers = self.workers.lock();
        workers.retain(|(_, stopping)| !stopping.is_cancelled());
        workers.push((sources, stopping));
    }

    /// The transports of the workers that are not stopping.
    pub fn consumed(&self) -> Vec<Arc<Source>> {
        let workers = self.workers.lock();
        workers
            .iter()
            .filter(|(_, stopping)| !stopping.is_cancelled())
            .flat_map(|(sources, _)| sources.clone())
            .collect()
    }
}
