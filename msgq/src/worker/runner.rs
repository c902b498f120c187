//! One slot of a worker, on the application's runtime.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use rustc_hash::FxHashSet;
use tokio::task::{JoinSet, coop};

use super::board::{Board, Job};
use super::observer::Observation;
use super::{Attempt, Engine, Source, poison};
use crate::bus::{Bus, Gatherer, Host, Shutdown};
use crate::serializer::TYPE_HEADER;
use crate::transport::Delivery;

/// What all slots share.
pub(super) struct Runner {
    pub engine: Arc<Engine>,
    pub sources: Vec<Arc<Source>>,
    pub bus: Option<Bus>,
    pub board: Arc<Board>,
    pub shutdown: Shutdown,
    /// Set if the application has batch handlers.
    pub gatherer: Option<Arc<Gatherer>>,
    /// The types that have none, and so need not be ready to step aside.
    pub unbatched: FxHashSet<&'static str>,
}

impl Runner {
    pub async fn run(self: Arc<Self>) {
        let transports: Arc<[_]> = self.sources.iter().map(|source| Arc::clone(&source.endpoint.name)).collect();
        let host = |batches| {
            let (shutdown, transports) = (self.shutdown.clone(), Arc::clone(&transports));
            Arc::new(Host { shutdown, transports, batches })
        };
        let (alone, mut aside) = (host(None), JoinSet::new());
        while let Some(job) = self.board.next_job().await {
            match self.gatherer.as_ref().filter(|_| self.may_gather(&job.delivery)) {
                None => self.attempt(job, &alone).await,
                Some(gatherer) => {
                    let (lane, receipt, started_at) = (job.lane, job.delivery.receipt, job.started_at);
                    let host = host(Some(gatherer.entrance(job.delivery.encoded.body.len())));
                    let (runner, own) = (Arc::clone(&self), Arc::clone(&host));
                    if let Err(rest) = host.until_aside(Box::pin(async move { runner.attempt(job, &own).await })).await
                    {
                        self.board.step_aside(lane, receipt, started_at);
                        aside.spawn(rest);
                        while aside.try_join_next().is_some() {}
                    }
                }
            }
            coop::consume_budget().await;
        }
        while aside.join_next().await.is_some() {}
    }

    /// A message that may be what kills its workers has no company in a batch either.
    fn may_gather(&self, delivery: &Delivery) -> bool {
        let name = delivery.encoded.headers.get(TYPE_HEADER);
        name.is_none_or(|name| !self.unbatched.contains(name.as_str())) && !poison::is_suspect(delivery)
    }

    async fn attempt(&self, Job { lane, delivery, started_at }: Job, host: &Arc<Host>) {
        let (source, receipt, due_at) = (&self.sources[lane], delivery.receipt, delivery.due_at);
        let attempt = Attempt { engine: &self.engine, source, bus: self.bus.as_ref(), host };
        match AssertUnwindSafe(pin!(attempt.run(delivery))).catch_unwind().await {
            Ok(outcome) => {
                if let Some(observer) =
                    self.engine.observers.observer.get().filter(|_| outcome.ran.is_some() || outcome.has_failed)
                {
                    let (took, has_failed) = (started_at.elapsed(), outcome.has_failed);
                    let waited =
                        due_at.map(|due_at| Duration::try_from(self.engine.core.clock.now().duration_since(due_at)));
                    observer.observe(Observation {
                        source,
                        message: outcome.ran,
                        waited: waited.map(|time| time.unwrap_or_default().saturating_sub(took)),
                        took: Some(took),
                        is_handled: outcome.is_handled(),
                        has_failed,
                        will_retry: has_failed && outcome.again_in.is_some(),
                    });
                }
                self.board.finish(lane, receipt, outcome, started_at);
            }
            // A stamp or an error panicked while being written. As after a crash, the lease runs out.
            Err(_) => self.board.let_lapse(lane, receipt),
        }
    }
}
