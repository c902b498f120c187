//! What is measured. Each scenario checks that the store agrees with what it counted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use futures_util::future::try_join_all;
use serde::Serialize;
use sqlx::{Connection, Executor, PgConnection};
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::systems::{Backend, Entrant, Job, OnJob, System, sharing_entrants};

const BURST: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(120);
const FUTURE_ROWS: u64 = 1_000_000;
const LATENCY_SAMPLES: u64 = 100;

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Scenario {
    /// From starting a worker until the store shows a backlog acknowledged
    Drain,
    /// The same, with the statistics of an empty table and a million rows that are not due
    StaleDrain,
    /// The same again, while another session holds a snapshot from before the backlog
    SnapshotDrain,
    /// A drain in Symfony's format
    SharedDrain,
    /// One caller awaits each message
    Enqueue1,
    /// 64 callers do
    Enqueue64,
    /// One call stores them all
    Bulk,
    /// The median time from dispatch to handler, with an idle worker in the same process
    Latency,
    /// 64 callers each await a reply, from a worker in the same process
    Ask64,
}

impl Scenario {
    pub fn applies_to(self, backend: Backend) -> bool {
        !matches!(self, Self::StaleDrain | Self::SnapshotDrain) || backend.has_statistics()
    }

    /// How many of `messages` to use. The slowest system of these takes minutes for them all.
    pub fn share(self, backend: Backend, messages: u64) -> u64 {
        match (self, backend) {
            (Self::SharedDrain, Backend::Sqlite | Backend::Postgres | Backend::Mysql) => messages.div_ceil(20),
            (Self::Drain | Self::Bulk, Backend::Mysql) => messages.div_ceil(2),
            _ => messages,
        }
    }

    pub fn entrants(self, backend: Backend) -> Vec<Entrant> {
        let takes_part = |entrant: &Entrant| match self {
            Self::Ask64 => entrant.has_replies,
            Self::StaleDrain | Self::SnapshotDrain => ["msgq", "graphile_worker"].contains(&entrant.name),
            // Without sharing commits among its callers, sqlx shows no limit of the server.
            Self::Enqueue64 => entrant.name != "sqlx",
            _ => true,
        };
        let all = if self == Self::SharedDrain { sharing_entrants(backend) } else { backend.entrants() };
        all.into_iter().filter(takes_part).collect()
    }

    pub async fn run(self, system: &Arc<dyn System>, url: &str, messages: u64) -> Result<f64> {
        match self {
            Self::Drain | Self::SharedDrain => drain(system, messages).await,
            Self::StaleDrain => {
                system.make_stale(FUTURE_ROWS).await?;
                drain(system, messages).await
            }
            Self::SnapshotDrain => {
                system.make_stale(FUTURE_ROWS).await?;
                let mut snapshot = PgConnection::connect(url).await?;
                snapshot.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await?;
                drain(system, messages).await
            }
            Self::Enqueue1 => enqueue(system, 1).await,
            Self::Enqueue64 => enqueue(system, 64).await,
            Self::Bulk => bulk(system, messages).await,
            Self::Latency => latency(system).await,
            Self::Ask64 => ask(system, 64).await,
        }
    }
}

async fn rate(system: &Arc<dyn System>, stored: u64, start: Instant) -> Result<f64> {
    let rate = stored as f64 / start.elapsed().as_secs_f64();
    let found = system.unacknowledged().await?;
    ensure!(found == stored, "{stored} messages were accepted, and the store has {found}");
    Ok(rate)
}

async fn bulk(system: &Arc<dyn System>, messages: u64) -> Result<f64> {
    let jobs = (0..messages).map(Job::new).collect();
    let start = Instant::now();
    system.enqueue_bulk(jobs).await?;
    rate(system, messages, start).await
}

/// Has each caller repeat `call` for one burst, and counts the calls. No two get the same id.
async fn burst<F>(system: &Arc<dyn System>, callers: u64, call: fn(Arc<dyn System>, u64) -> F) -> Result<u64>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let start = Instant::now();
    let caller = |system: Arc<dyn System>, number| async move {
        let mut count = 0;
        while start.elapsed() < BURST {
            call(Arc::clone(&system), count * callers + number).await?;
            count += 1;
        }
        anyhow::Ok(count)
    };
    let counts = try_join_all((0..callers).map(|number| tokio::spawn(caller(Arc::clone(system), number)))).await?;
    counts.into_iter().sum()
}

async fn enqueue(system: &Arc<dyn System>, callers: u64) -> Result<f64> {
    let start = Instant::now();
    let stored = burst(system, callers, |system, id| async move { system.enqueue(Job::new(id)).await }).await?;
    rate(system, stored, start).await
}

async fn ask(system: &Arc<dyn System>, callers: u64) -> Result<f64> {
    async fn ask_one(system: Arc<dyn System>, id: u64) -> Result<()> {
        let reply = system.ask(Job::new(id)).await?;
        ensure!(reply == id, "request {id} got the reply to {reply}");
        Ok(())
    }

    let watch = async {
        // The first reply shows that the worker and the reply queue are up.
        ask_one(Arc::clone(system), u64::MAX).await?;
        let start = Instant::now();
        let answered = burst(system, callers, ask_one).await?;
        Ok(answered as f64 / start.elapsed().as_secs_f64())
    };
    with_worker(system, Arc::new(|_| ()), watch).await
}

/// Runs a worker for as long as `watch` takes.
async fn with_worker<T>(system: &Arc<dyn System>, on_job: OnJob, watch: impl Future<Output = Result<T>>) -> Result<T> {
    let (system, stop) = (Arc::clone(system), CancellationToken::new());
    let token = stop.clone();
    let mut worker = tokio::spawn(async move { system.work(on_job, token).await });
    let result = tokio::select! {
        ended = &mut worker => bail!("the worker ended early: {ended:?}"),
        result = timeout(PATIENCE, watch) => result,
    };
    stop.cancel();
    worker.await??;
    result?
}

async fn drain(system: &Arc<dyn System>, messages: u64) -> Result<f64> {
    bulk(system, messages).await?;
    system.prepare_backlog().await?;
    let runs: Arc<[AtomicU8]> = (0..messages).map(|_| AtomicU8::new(0)).collect();
    let (left, all_ran) = (AtomicU64::new(messages), Arc::new(Notify::new()));
    let (counts, notify) = (Arc::clone(&runs), Arc::clone(&all_ran));
    let on_job = move |id: u64| {
        if counts[id as usize].fetch_add(1, Relaxed) == 0 && left.fetch_sub(1, Relaxed) == 1 {
            notify.notify_one();
        }
    };

    let start = Instant::now();
    let watch = async {
        all_ran.notified().await;
        while !system.hides_deliveries() && system.unacknowledged().await? > 0 {
            sleep(Duration::from_millis(2)).await;
        }
        Ok(start.elapsed())
    };
    let mut took = with_worker(system, Arc::new(on_job), watch).await?;
    if system.hides_deliveries() {
        // The worker has closed its channel, so whatever it did not acknowledge is ready again.
        took = start.elapsed();
        let left = system.unacknowledged().await?;
        ensure!(left == 0, "{left} messages were never acknowledged");
    }
    ensure!(runs.iter().all(|runs| runs.load(Relaxed) == 1), "a message ran more than once");
    Ok(messages as f64 / took.as_secs_f64())
}

async fn latency(system: &Arc<dyn System>) -> Result<f64> {
    let (handled, mut arrivals) = mpsc::unbounded_channel();
    let watch = async {
        let mut samples = Vec::new();
        for id in 0..LATENCY_SAMPLES {
            // Uneven pauses keep a polling worker from falling into step.
            sleep(Duration::from_millis(10 + id % 17)).await;
            let start = Instant::now();
            system.enqueue(Job::new(id)).await?;
            let arrival: Instant = arrivals.recv().await.unwrap_or(start + PATIENCE);
            samples.push((arrival - start).as_secs_f64() * 1000.0);
        }
        Ok(crate::report::median(samples))
    };
    with_worker(system, Arc::new(move |_| _ = handled.send(Instant::now())), watch).await
}
