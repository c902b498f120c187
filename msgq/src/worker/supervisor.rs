//! Starts a worker's tasks, watches its limits, and winds it down.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join, join_all};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::board::{Board, Totals};
use super::fetch::Feed;
use super::relay::Relay;
use super::runner::Runner;
use super::steward::{FIRST_ORDERS, Steward};
use super::{Engine, Options, Source};
use crate::bus::{Gatherer, Shutdown};
use crate::message::event::{WorkerStarted, WorkerStopped};
use crate::message::{Error, Result, text};
use crate::scheduler::Ticker;
use crate::transport::{Io, Transport};

const TIDY_INTERVAL: Duration = Duration::from_millis(100);
const EMPTY_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// How long the last writes may take once the grace period is over. What they miss, leases recover.
const LAST_WRITES: Duration = Duration::from_secs(1);

/// Stops a worker from outside.
#[derive(Clone, Default)]
pub(crate) struct Control {
    /// Begins the grace period.
    pub stop: CancellationToken,
    /// Ends it.
    pub abort: CancellationToken,
}

struct Supervisor {
    engine: Arc<Engine>,
    sources: Vec<Arc<Source>>,
    /// For each of `sources`.
    transports: Vec<Arc<dyn Transport>>,
    outboxes: Vec<Arc<Source>>,
    options: Options,
    board: Arc<Board>,
    control: Control,
    steward: Option<Steward>,
    /// For each schedule, whether it has sent every tick that is due.
    caught_up: Vec<Arc<AtomicBool>>,
    /// Asks running handlers to end early. A count that is reached does not.
    ending: CancellationToken,
}

pub(super) async fn run(
    engine: Arc<Engine>,
    sources: Vec<Arc<Source>>,
    options: Options,
    control: Control,
) -> Result<()> {
    let transports: Vec<_> = sources.iter().map(|source| Arc::clone(&source.endpoint.name)).collect();
    let (outboxes, sources): (Vec<_>, Vec<_>) = sources.into_iter().partition(|source| source.is_outbox);
    let (lanes, board) = (narrowed(&sources, &options.queues)?, Board::new(&sources, &options));
    tracing::info!(concurrency = board.slots(), "consuming {}", text::list(&transports));
    engine.core.emit(|| WorkerStarted { transports: transports.clone() });

    // If the caller drops this future, the supervisor still gives the messages back.
    let _on_drop = (control.stop.clone().drop_guard(), control.abort.clone().drop_guard());
    engine.observers.add_worker([&sources[..], &outboxes].concat(), board.stopping.clone());
    let ending = CancellationToken::new();
    let runner = Arc::new(Runner {
        engine: Arc::clone(&engine),
        sources: sources.clone(),
        bus: options.bus.clone(),
        board: Arc::clone(&board),
        shutdown: Shutdown(Some(ending.clone())),
        gatherer: engine.core.handled_types(true).next().map(|_| Gatherer::new(board.slots(), board.stopping.clone())),
        unbatched: engine.core.handled_types(false).collect(),
    });
    let runners = (0..board.slots()).map(|_| Arc::clone(&runner).run()).collect();
    let supervisor = Arc::new(Supervisor {
        steward: Steward::new(&engine, &sources, &outboxes, &board),
        caught_up: sources.iter().filter(|source| source.schedule.is_some()).map(|_| Arc::default()).collect(),
        engine: Arc::clone(&engine),
        sources,
        transports: lanes,
        outboxes,
        options,
        board: Arc::clone(&board),
        ending,
        control,
    });
    let result = engine.io.run(supervisor.supervise(runners)).await;

    let Totals { handled, failed } = board.totals();
    engine.core.emit(|| WorkerStopped { transports, handled, failed });
    let reason = result.map_err(Error::other)??;
    tracing::info!(handled, failed, "stopped: {reason}");
    Ok(())
}

impl Supervisor {
    /// Runs on the I/O thread, and returns why the worker stopped.
    async fn supervise(self: Arc<Self>, runners: JoinSet<()>) -> Result<&'static str> {
        if let Some(steward) = &self.steward {
            self.control.stop.run_until_cancelled(timeout(FIRST_ORDERS, steward.obey())).await;
        }
        let ((mut loops, feeds), mut senders) = (self.start_loops(), self.start_senders());
        let reason = tokio::select! {
            biased;
            () = self.control.stop.cancelled() => Ok("asked to"),
            () = self.until_told_to_stop() => Ok("told to by `stop-workers`"),
            () = self.board.stopping.cancelled() => Ok("reached its limit"),
            () = sleep(self.options.time_limit.unwrap_or(Duration::MAX)) => Ok("reached its time limit"),
            () = self.tidy_until_too_large() => Ok("reached its memory limit"),
            () = self.until_empty(), if self.options.stop_when_empty => Ok("nothing is left to do"),
            error = first_error(&mut loops) => Err(error),
            error = first_error(&mut senders) => Err(error),
        };
        // In this order, or a handler that ends early would make room for the next message.
        let has_reached_count = self.board.stopping.is_cancelled();
        self.board.stop();
        if !has_reached_count {
            self.ending.cancel();
        }

        tokio::join!(self.wind_down(runners), async { _ = timeout(LAST_WRITES * 2, senders.join_all()).await });
        drop(loops);
        let (closed, withdrawn) = (feeds.iter().map(|feed| feed.close()), self.steward.iter().map(Steward::withdraw));
        _ = timeout(LAST_WRITES, join(join_all(closed), join_all(withdrawn))).await;
        reason
    }

    async fn wind_down(&self, mut runners: JoinSet<()>) {
        // A limit cuts no handler short. Only a request to stop starts the grace period.
        let finish = async {
            self.board.handlers_done().await;
            _ = timeout(LAST_WRITES, self.board.claims_done()).await;
            _ = timeout(self.options.grace.max(LAST_WRITES), self.board.all_settled()).await;
        };
        tokio::select! {
            () = finish => return,
            () = self.grace_period() => runners.abort_all(),
        }
        match self.board.abandon() {
            0 => {}
            count => tracing::warn!(count, "giving back messages whose handlers did not finish in time"),
        }
        _ = timeout(LAST_WRITES, self.board.claims_done().then(|()| self.board.all_settled())).await;
    }

    /// Starts the relays and schedules, which finish what they are sending when the worker stops.
    fn start_senders(&self) -> JoinSet<Result<()>> {
        let start = |outbox: &Arc<Source>| {
            let relay = Relay::new(&self.engine, outbox);
            let (poll, stopping) = (self.options.poll, self.board.stopping.clone());
            async move { relay.run(poll, &stopping).await }
        };
        let mut senders: JoinSet<_> = self.outboxes.iter().map(start).collect();
        let schedules = self.sources.iter().filter_map(|source| source.schedule.as_ref().zip(self.steward.as_ref()));
        for ((schedule, steward), caught_up) in schedules.zip(&self.caught_up) {
            let ticker = Ticker::new(&self.engine.core, schedule);
            senders.spawn(
                ticker.run(steward.orders.subscribe(), Arc::clone(caught_up), self.board.stopping.clone()).map(Ok),
            );
        }
        senders
    }

    fn start_loops(self: &Arc<Self>) -> (JoinSet<Result<()>>, Vec<Arc<Feed>>) {
        let (mut loops, mut feeds, this) = (JoinSet::new(), Vec::new(), Arc::clone(self));
        loops.spawn(async move { join_all(this.steward.iter().map(Steward::attend)).map(|_| Ok(())).await });
        loops.spawn(summarise(Arc::clone(&self.board)));
        for (lane, source) in self.sources.iter().enumerate() {
            let (engine, board, poll) = (Arc::clone(&self.engine), Arc::clone(&self.board), self.options.poll);
            let receiver = self.transports[lane].receiver();
            let orders = self.steward.as_ref().map(|steward| steward.orders.subscribe());
            let feed = Arc::new(Feed {
                engine,
                source: Arc::clone(source),
                receiver,
                board,
                lane,
                orders,
                telling: Default::default(),
            });
            loops.spawn(Arc::clone(&feed).settle().map(Ok));
            if let Some(lease) = source.endpoint.capabilities.lease {
                let feed = Arc::clone(&feed);
                loops.spawn(async move { feed.renew(lease).map(Ok).await });
            }
            feeds.push(Arc::clone(&feed));
            loops.spawn(async move { feed.fetch(poll).await });
        }
        (loops, feeds)
    }

    /// As in Symfony, that cuts no handler short.
    async fn until_told_to_stop(&self) {
        match &self.steward {
            Some(steward) => steward.until_told_to_stop().await,
            None => std::future::pending().await,
        }
    }

    async fn grace_period(&self) {
        self.control.stop.cancelled().await;
        self.ending.cancel();
        _ = timeout(self.options.grace, self.control.abort.cancelled()).await;
    }

    async fn tidy_until_too_large(&self) {
        let is_over = |limit| memory_stats::memory_stats().is_some_and(|used| used.physical_mem as u64 > limit);
        loop {
            sleep(TIDY_INTERVAL).await;
            self.board.tidy();
            if self.options.memory_limit.is_some_and(is_over) {
                return;
            }
        }
    }

    async fn until_empty(&self) {
        loop {
            self.board.all_settled().await;
            let check = tokio::time::Instant::now();
            if self.is_empty().await {
                return;
            }
            // Counting a large queue is slow, so it takes a fraction of the time at most.
            sleep(EMPTY_CHECK_INTERVAL.max(check.elapsed() * 4)).await;
        }
    }

    async fn is_empty(&self) -> bool {
        // A tick that is due counts as ready.
        let is_caught_up = || self.caught_up.iter().all(|flag| flag.load(Ordering::Relaxed));
        let Some(idle) = self.board.idle().filter(|_| is_caught_up()) else { return false };
        // Outboxes come first, because their messages move on to the lanes.
        for outbox in &self.outboxes {
            if !outbox.endpoint.stats().await.is_ok_and(|stats| stats.ready == Some(0) && stats.in_flight == Some(0)) {
                return false;
            }
        }
        for (lane, transport) in self.transports.iter().enumerate().filter(|(lane, _)| !self.board.is_paused(*lane)) {
            if !self.board.has_run_dry(lane) {
                return false;
            }
            let Ok(Ok(stats)) = Io::in_time(transport.stats()).await else { return false };
            if stats.ready > Some(0) || stats.in_flight > Some(0) {
                return false;
            }
            // What cannot be counted may be on its way here, and only a later claim can tell.
            let counted_at = std::time::Instant::now();
            while stats.in_flight.is_none() && !self.board.found_empty(lane, counted_at) && !self.board.is_paused(lane)
            {
                sleep(EMPTY_CHECK_INTERVAL / 5).await;
            }
        }
        self.board.idle() == Some(idle)
    }
}

/// The transport of each lane, narrowed to the queues that were asked for.
fn narrowed(sources: &[Arc<Source>], queues: &[String]) -> Result<Vec<Arc<dyn Transport>>> {
    let narrow = |source: &Arc<Source>| match queues {
        [] => Ok(Arc::clone(&source.endpoint.transport)),
        _ => source.endpoint.transport.only_queues(queues).ok_or_else(|| {
            Error::Usage(format!(
                "`{}` does not have the queues {}; `--queues` is for AMQP",
                source.name(),
                text::list(queues)
            ))
        }),
    };
    sources.iter().map(narrow).collect()
}

/// Logs what was done in each minute in which anything was.
async fn summarise(board: Arc<Board>) -> Result<()> {
    loop {
        let before = board.totals();
        sleep(Duration::from_mins(1)).await;
        let (now, running) = (board.totals(), board.in_progress());
        if now != before || running > 0 {
            tracing::info!(
                handled = now.handled - before.handled,
                failed = now.failed - before.failed,
                running,
                "in the last minute"
            );
        }
    }
}

async fn first_error(loops: &mut JoinSet<Result<()>>) -> Error {
    while let Some(ended) = loops.join_next().await {
        if let Err(error) = ended.map_err(Error::other).flatten() {
            return error;
        }
    }
    std::future::pending().await
}
