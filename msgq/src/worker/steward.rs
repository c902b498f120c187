//! Follows the operators' orders in the store, and tells it that this worker is alive.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::board::{Board, Totals};
use super::{Engine, Source};
use crate::flow::control::{HEARTBEAT, HISTORY, Orders, WorkerInfo};
use crate::message::{MessageId, Result};
use crate::store::SharedStore;

const POLL: Duration = Duration::from_millis(500);
/// How long a store that does not answer holds up the first message, which must respect pauses.
pub(super) const FIRST_ORDERS: Duration = Duration::from_secs(2);
const SCHEDULE_CHECK: Duration = Duration::from_mins(1);

pub(super) struct Steward {
    engine: Arc<Engine>,
    store: SharedStore,
    lanes: Vec<Arc<Source>>,
    board: Arc<Board>,
    info: WorkerInfo,
    /// One call to the store at a time, since each more would take a connection of the database's few.
    turn: tokio::sync::Mutex<()>,
    /// `None` until the store has answered.
    pub orders: watch::Sender<Option<Orders>>,
}

impl Steward {
    /// There is none without a store.
    pub fn new(
        engine: &Arc<Engine>,
        lanes: &[Arc<Source>],
        outboxes: &[Arc<Source>],
        board: &Arc<Board>,
    ) -> Option<Self> {
        let (store, now) = (engine.core.stores.shared.clone()?, engine.core.clock.now());
        let info = WorkerInfo {
            id: MessageId::generate(),
            host: gethostname::gethostname().to_string_lossy().into(),
            pid: std::process::id(),
            transports: lanes.iter().chain(outboxes).map(|source| source.name().into()).collect(),
            concurrency: board.slots(),
            started_at: now,
            seen_at: now,
            running: 0,
            handled: 0,
            failed: 0,
            history: Default::default(),
        };
        let (engine, board) = (Arc::clone(engine), Arc::clone(board));
        Some(Self {
            engine,
            store,
            lanes: lanes.to_vec(),
            board,
            info,
            turn: Default::default(),
            orders: watch::Sender::default(),
        })
    }

    async fn in_turn<T>(&self, call: impl Future<Output = T>) -> T {
        let _turn = self.turn.lock().await;
        call.await
    }

    /// Reads the orders once, and tells whether they are to stop.
    pub async fn obey(&self) -> Result<bool> {
        let orders = self.in_turn(Orders::read(&self.store)).await?;
        for (lane, source) in self.lanes.iter().enumerate() {
            let is_paused = orders.paused.contains(source.name());
            if is_paused != self.board.is_paused(lane) {
                tracing::info!(transport = source.name(), "{}", if is_paused { "paused" } else { "resumed" });
                self.board.set_paused(lane, is_paused);
            }
        }
        let must_stop = self.orders.borrow().as_ref().is_some_and(|known| known.stops != orders.stops);
        self.orders.send_if_modified(|known| known.replace(orders.clone()) != Some(orders));
        Ok(must_stop)
    }

    /// Returns once all workers are told to stop.
    pub async fn until_told_to_stop(&self) {
        let mut has_warned = false;
        loop {
            match self.obey().await {
                Ok(true) => return,
                Ok(false) => has_warned = false,
                Err(_) if has_warned => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot see pauses or `stop-workers`; trying again");
                    has_warned = true;
                }
            }
            sleep(POLL).await;
        }
    }

    /// Never returns.
    pub async fn attend(&self) {
        tokio::join!(self.announce(), self.watch_schedules());
    }

    async fn announce(&self) {
        let (mut info, mut counted, mut beat) =
            (self.info.clone(), vec![Totals::default(); self.lanes.len()], interval(HEARTBEAT));
        beat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            beat.tick().await;
            for (lane, (source, before)) in self.lanes.iter().zip(&mut counted).enumerate() {
                let (now, history) =
                    (self.board.totals_of(lane), info.history.entry(source.name().into()).or_default());
                history.push_back([now.handled - before.handled, now.failed - before.failed]);
                while history.len() > HISTORY || history.front() == Some(&[0, 0]) {
                    history.pop_front();
                }
                *before = now;
            }
            Totals { handled: info.handled, failed: info.failed } = self.board.totals();
            (info.seen_at, info.running) = (self.engine.core.clock.now(), self.board.in_progress());
            if let Err(error) = self.in_turn(info.announce(&self.store)).await {
                tracing::debug!(%error, "cannot tell the store that this worker is alive");
            }
        }
    }

    /// If this fails, the entry expires.
    pub async fn withdraw(&self) {
        _ = self.info.withdraw(&self.store).await;
    }

    async fn watch_schedules(&self) {
        let schedules =
            self.engine.sources.iter().filter(|source| source.schedule.is_some()).map(|source| source.name());
        let others: Vec<_> = schedules.filter(|name| self.lanes.iter().all(|lane| lane.name() != *name)).collect();
        let mut reported = HashSet::new();
        while !others.is_empty() {
            if let Ok(workers) = self.in_turn(WorkerInfo::all(&self.store)).await {
                let is_consumed =
                    |name: &str| workers.iter().flat_map(|worker| &worker.transports).any(|own| own == name);
                let left: HashSet<_> = others.iter().filter(|name| !is_consumed(name)).collect();
                for name in left.difference(&reported) {
                    tracing::warn!("no worker consumes `{name}`, so its tasks do not run; add it to `consume`");
                }
                reported = left;
            }
            sleep(SCHEDULE_CHECK).await;
        }
    }
}
