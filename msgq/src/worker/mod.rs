//! Consumes transports: fetch, run, settle.
//!
//! Each transport is a lane, with loops on the I/O thread that claim, renew and settle. Runners on
//! the application's runtime call the handlers. They meet only at the [`board`], so claiming,
//! running and settling overlap, and no lane waits for another.

mod absences;
mod admit;
mod attempt;
mod board;
mod fate;
mod fetch;
mod lease;
pub(crate) mod observer;
mod poison;
mod prefetch;
mod record;
mod relay;
mod request;
mod retry;
mod runner;
mod settle;
mod steward;
mod supervisor;
mod verdict;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use attempt::Attempt;
pub(crate) use fate::Fate;
pub(crate) use record::Record;
pub(crate) use retry::ExponentialBackoff;
pub use retry::RetryStrategy;
pub(crate) use supervisor::Control;

use crate::bus::{Bus, Core};
use crate::flow::RateLimiter;
use crate::message::{Error, Result};
use crate::scheduler::Schedule;
use crate::transport::{Endpoint, Io};

const DEFAULT_CONCURRENCY: usize = 8;
/// Each slot is a task. This is far above what one process can use.
const MAX_CONCURRENCY: usize = 65_536;

/// What all workers of an application share.
pub(crate) struct Engine {
    pub core: Arc<Core>,
    pub sources: Vec<Arc<Source>>,
    pub io: Io,
    pub observers: observer::Observers,
}

/// A transport, and what to do when its messages fail.
pub(crate) struct Source {
    pub endpoint: Arc<Endpoint>,
    pub retry: Arc<dyn RetryStrategy>,
    /// `None` for the last of a chain of failure transports, which cannot be consumed.
    pub failures: Option<Arc<Endpoint>>,
    pub holds_failures: bool,
    /// Consuming it relays its messages, and handles none.
    pub is_outbox: bool,
    pub concurrency: Option<usize>,
    pub unknown_type_grace: Duration,
    pub limiter: Option<RateLimiter>,
    /// The schedule whose ticks it holds.
    pub schedule: Option<Arc<Schedule>>,
}

impl Engine {
    pub fn source(&self, name: &str) -> Option<&Arc<Source>> {
        self.sources.iter().find(|source| source.name() == name)
    }
}

impl Source {
    pub fn name(&self) -> &str {
        &self.endpoint.name
    }
}

/// A worker that has not started. Get one from [`Messenger::worker`](crate::Messenger::worker).
#[must_use = "a worker does nothing until it is run"]
pub struct Worker {
    engine: Arc<Engine>,
    sources: Result<Vec<Arc<Source>>>,
    options: Options,
}

#[derive(Clone)]
struct Options {
    concurrency: Option<usize>,
    grace: Duration,
    poll: Duration,
    bus: Option<Bus>,
    queues: Vec<String>,
    strict_order: bool,
    stop_when_empty: bool,
    limit: Option<u64>,
    failure_limit: Option<u64>,
    time_limit: Option<Duration>,
    memory_limit: Option<u64>,
}

impl Worker {
    pub(crate) fn new(engine: Arc<Engine>, sources: Result<Vec<Arc<Source>>>) -> Self {
        let options = Options {
            concurrency: None,
            grace: Duration::from_secs(25),
            poll: Duration::from_secs(1),
            bus: None,
            queues: Vec::new(),
            strict_order: false,
            stop_when_empty: false,
            limit: None,
            failure_limit: None,
            time_limit: None,
            memory_limit: None,
        };
        Self { engine, sources, options }
    }

    /// How many messages run at once. The default is 8; 1 keeps their order.
    pub fn concurrency(mut self, concurrency: usize) -> Self {
        self.options.concurrency = Some(concurrency);
        self
    }

    /// How long running handlers get to finish once the worker is told to stop. The default is 25 seconds.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.options.grace = grace;
        self
    }

    /// The longest that an idle worker goes without trying to claim. The default is 1 second.
    pub fn sleep(mut self, sleep: Duration) -> Self {
        self.options.poll = sleep;
        self
    }

    /// Sends every message through this bus, instead of the one that dispatched it.
    pub fn bus(mut self, bus: Bus) -> Self {
        self.options.bus = Some(bus);
        self
    }

    /// Consumes only these queues of its AMQP transports.
    pub fn queues(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.options.queues = names.into_iter().map(Into::into).collect();
        self
    }

    /// Starts nothing from a later transport while an earlier one has messages ready.
    pub fn strict_order(mut self) -> Self {
        self.options.strict_order = true;
        self
    }

    /// Stops once nothing is ready or in flight, and none of this worker's retries is pending.
    pub fn stop_when_empty(mut self) -> Self {
        self.options.stop_when_empty = true;
        self
    }

    /// Stops after this many deliveries, failed ones included.
    pub fn limit(mut self, deliveries: u64) -> Self {
        self.options.limit = Some(deliveries);
        self
    }

    /// Stops after this many failed attempts.
    pub fn failure_limit(mut self, failures: u64) -> Self {
        self.options.failure_limit = Some(failures);
        self
    }

    /// Starts no message after this long.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.options.time_limit = Some(limit);
        self
    }

    /// Stops once the process's resident memory passes this many bytes.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.options.memory_limit = Some(bytes);
        self
    }

    /// Runs until one of its limits is reached.
    pub async fn run(self) -> Result<()> {
        self.run_until(std::future::pending::<()>()).await
    }

    /// Runs until `shutdown` completes or a limit is reached.
    ///
    /// It then stops claiming, gives back what it has not started, waits for the grace period, and
    /// gives back the rest without spending retries. Dropping this future skips the wait.
    pub async fn run_until(self, shutdown: impl Future) -> Result<()> {
        let control = Control::default();
        let mut work = std::pin::pin!(self.run_under(control.clone()));
        tokio::select! {
            result = &mut work => return result,
            _ = shutdown => control.stop.cancel(),
        }
        work.await
    }

    pub(crate) async fn run_under(self, control: Control) -> Result<()> {
        let sources = self.sources?;
        let mut wanted = sources.iter().filter_map(|source| source.concurrency).chain(self.options.concurrency);
        if wanted.any(|concurrency| !(1..=MAX_CONCURRENCY).contains(&concurrency)) {
            return Err(Error::Usage(format!("concurrency is from 1 to {MAX_CONCURRENCY}")));
        }
        supervisor::run(self.engine, sources, self.options, control).await
    }
}
