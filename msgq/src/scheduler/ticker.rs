//! One worker's watches on one schedule. Each task is looked at by itself, so a stalled one holds up no other.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use jiff::Timestamp;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::watch::Watch;
use super::{Schedule, Task};
use crate::bus::Core;
use crate::flow::control::Orders;
use crate::message::{Due, Result};

/// The longest sleep. It bounds the effect of a clock that jumps.
const NAP: Duration = Duration::from_secs(1);

/// How often the tasks are read with no order to. Whoever changed them may have died before giving one.
const REREAD: Duration = Duration::from_mins(1);

pub(crate) struct Ticker {
    core: Arc<Core>,
    schedule: Arc<Schedule>,
    /// The value of [`Orders::schedules`] for which the tasks were read. `None` while paused.
    revision: Option<u64>,
    reread_at: Timestamp,
    /// By id.
    tasks: HashMap<String, Arc<Task>>,
    /// By time and task, without those that are being looked at.
    waiting: BTreeMap<(Timestamp, String), Watch>,
    /// How many of those are behind.
    behind: usize,
}

impl Ticker {
    pub fn new(core: &Arc<Core>, schedule: &Arc<Schedule>) -> Self {
        Self {
            core: Arc::clone(core),
            schedule: Arc::clone(schedule),
            revision: None,
            reread_at: Timestamp::MIN,
            tasks: HashMap::new(),
            waiting: BTreeMap::new(),
            behind: 0,
        }
    }

    /// Ends with the ticks that it is sending when the worker stops.
    pub async fn run(
        mut self,
        mut orders: watch::Receiver<Option<Orders>>,
        is_caught_up: Arc<AtomicBool>,
        stopping: CancellationToken,
    ) {
        let (core, schedule, mut looking) =
            (Arc::clone(&self.core), Arc::clone(&self.schedule), FuturesUnordered::new());
        let (mut is_informed, mut has_news) = (false, true);
        while !stopping.is_cancelled() {
            if has_news || self.is_stale() {
                let known = orders.borrow_and_update().clone();
                if let Some(known) = known {
                    let followed = self.follow(&known).await;
                    has_news = followed
                        .inspect_err(|error| tracing::warn!(%error, "cannot read a schedule; trying again"))
                        .is_err();
                    is_informed |= !has_news;
                }
            }
            while let Some(watch) = self.take_due() {
                looking.push(watch.look(&core, &schedule));
            }
            is_caught_up.store(is_informed && looking.is_empty() && self.behind == 0, Ordering::Relaxed);
            tokio::select! {
                Some(watch) = looking.next() => self.put_back(watch),
                Ok(()) = orders.changed() => has_news = true,
                () = tokio::time::sleep(core.clock.until(self.next()).min(NAP)) => {}
                () = stopping.cancelled() => {}
            }
        }
        looking.count().await;
    }

    /// Sends one tick of each task that is due, and returns when to call it again.
    pub async fn send_due(&mut self, orders: &Orders) -> Result<Timestamp> {
        self.follow(orders).await?;
        for watch in Vec::from_iter(std::iter::from_fn(|| self.take_due())) {
            let watch = watch.look(&self.core, &self.schedule).await;
            self.put_back(watch);
        }
        Ok(self.next())
    }

    /// A pause ends every watch, so that what falls due meanwhile counts as missed.
    async fn follow(&mut self, orders: &Orders) -> Result<()> {
        let revision = (!orders.paused.contains(&*self.schedule.endpoint.name)).then_some(orders.schedules);
        if revision == self.revision && !self.is_stale() {
            return Ok(());
        }
        let tasks = if revision.is_some() { self.schedule.tasks().await? } else { Vec::new() };
        let known = std::mem::replace(&mut self.tasks, tasks.into_iter().map(|task| (task.id.clone(), task)).collect());
        let new = self.tasks.values().filter(|task| !known.contains_key(&task.id)).cloned().map(Watch::new);
        (self.revision, self.behind) = (revision, 0);
        self.reread_at = Due::After(REREAD).from(self.core.clock.now());
        Vec::from_iter(std::mem::take(&mut self.waiting).into_values().chain(new))
            .into_iter()
            .for_each(|watch| self.put_back(watch));
        Ok(())
    }

    fn is_stale(&self) -> bool {
        self.reread_at <= self.core.clock.now()
    }

    fn take_due(&mut self) -> Option<Watch> {
        let watch = self.waiting.first_entry().filter(|first| first.key().0 <= self.core.clock.now())?.remove();
        self.behind -= usize::from(watch.is_behind);
        Some(watch)
    }

    /// Drops the watch if its task has gone meanwhile.
    fn put_back(&mut self, mut watch: Watch) {
        let Some(task) = self.tasks.get(&watch.task.id) else { return };
        watch.task = Arc::clone(task);
        self.behind += usize::from(watch.is_behind);
        let twin = self.waiting.insert((watch.next, watch.task.id.clone()), watch);
        self.behind -= usize::from(twin.is_some_and(|twin| twin.is_behind));
    }

    fn next(&self) -> Timestamp {
        self.waiting.first_key_value().map_or(Timestamp::MAX, |((time, _), _)| *time)
    }
}
