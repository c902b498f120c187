//! Runs a task for a tick: once, and never beside itself.

use std::any::TypeId;
use std::time::Duration;

use jiff::Timestamp;
use msgq_macros::Message;
use serde::{Deserialize, Serialize};

use crate::bus::{Context, Core, Needs, TaskArgument};
use crate::flow::{Seat, Slots};
use crate::message::event::{TaskFinished, TaskStarted};
use crate::message::stamp::ScheduledStamp;
use crate::message::{Envelope, Error, HandlerError, HandlerResult, IntoTimestamp, MessageId, Result};
use crate::store::{AFTER_OUTAGE, Edit, FOR_GOOD, SharedStore, digest};
use crate::transport::Endpoint;

/// How long the store remembers which message a tick was. A sender that stalls past its reservation
/// can send a second one, which is dropped within this time.
const TICK_MEMORY: Duration = Duration::from_hours(6);

/// One due time of a scheduled task, as that task's argument.
#[derive(Message, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[message(name = "msgq.tick")]
pub struct Tick {
    due_at: Timestamp,
}

impl Tick {
    /// A tick, to call a task directly in a test.
    pub fn new(due_at: impl IntoTimestamp) -> Self {
        Self { due_at: due_at.into_timestamp() }
    }

    /// The scheduled time. It stays the same when the run is late or retried.
    pub fn due_at(&self) -> Timestamp {
        self.due_at
    }
}

#[diagnostic::do_not_recommend]
impl TaskArgument for Tick {
    fn bind(needs: &mut Needs) -> fn(Context<'_>) -> HandlerResult<Self> {
        needs.owned_message()
    }
}

/// Whether this program has a function for the task.
pub(crate) fn is_known(core: &Core, task: &str) -> bool {
    core.routes
        .get(&TypeId::of::<Tick>())
        .is_some_and(|route| route.handlers.iter().any(|handler| handler.name == task))
}

pub(super) fn seats(store: &SharedStore, task: &str) -> Slots {
    Slots { store: store.clone(), entry: format!("running/{}", digest(&[task])) }
}

/// A task's latest run, by the store's clock.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LastRun {
    pub due_at: Timestamp,
    pub started_at: Timestamp,
    /// `None` while it runs, or if its worker died.
    pub finished_at: Option<Timestamp>,
    pub failed: bool,
}

impl LastRun {
    pub(super) fn entry(task: &str) -> String {
        format!("run/{}", digest(&[task]))
    }

    pub async fn read(store: &SharedStore, task: &str) -> Result<Option<Self>> {
        store.get(&Self::entry(task)).await
    }
}

/// One run of a task. It is guarded outside the bus, so that the store is never needed inside a
/// middleware's transaction.
pub(crate) struct Scheduled<'a> {
    core: &'a Core,
    stamp: ScheduledStamp,
    id: MessageId,
}

impl<'a> Scheduled<'a> {
    pub fn of(core: &'a Core, envelope: &Envelope) -> Option<Self> {
        Some(Self { core, stamp: envelope.last::<ScheduledStamp>()?.clone(), id: envelope.id() })
    }

    /// Runs `dispatch` for a delivery from `endpoint`, unless that is a second copy of a tick.
    pub async fn guard(self, endpoint: &Endpoint, dispatch: impl Future<Output = Result<()>>) -> Result<()> {
        let entered = tokio::try_join!(self.seat(endpoint.capabilities.lease), self.is_first_copy(endpoint));
        match entered {
            Ok((seat, false)) => {
                Seat::release(seat.ok().flatten()).await;
                Ok(())
            }
            Ok((seat, true)) => self.run(seat.map_err(HandlerError::snooze)?, dispatch).await,
            Err(error) => {
                tracing::warn!(task = self.stamp.task, %error, "cannot start a task; trying again");
                Err(HandlerError::snooze(AFTER_OUTAGE).into())
            }
        }
    }

    /// Runs `dispatch` outside the schedule, unless the task is running.
    pub async fn run_now(self, dispatch: impl Future<Output = Result<()>>) -> Result<()> {
        let busy = |_| Error::other(format!("`{}` is running already, and may not overlap", self.stamp.task));
        self.run(self.seat(None).await?.map_err(busy)?, dispatch).await
    }

    async fn seat(&self, lease: Option<Duration>) -> Result<Result<Option<Seat>, Duration>> {
        match self.core.stores.shared.as_ref().filter(|_| !self.stamp.may_overlap) {
            Some(store) => Ok(seats(store, &self.stamp.task).take(1, lease).await?.map(Some)),
            None => Ok(Ok(None)),
        }
    }

    async fn is_first_copy(&self, endpoint: &Endpoint) -> Result<bool> {
        let (Some(store), id) = (&self.core.stores.shared, self.id) else { return Ok(true) };
        let entry = format!("tick/{}", digest(&[&self.stamp.trigger, &self.stamp.due_at.to_string(), &endpoint.name]));
        let claim = move |_, first: Option<MessageId>| match first {
            Some(first) => (Edit::Keep, first == id),
            None => (Edit::Put(id, TICK_MEMORY), true),
        };
        store.update(&entry, claim).await
    }

    async fn run(&self, seat: Option<Seat>, dispatch: impl Future<Output = Result<()>>) -> Result<()> {
        let (task, due_at) = (&self.stamp.task, self.stamp.due_at);
        self.core.emit(|| TaskStarted { task: task.clone(), due_at });
        let started =
            self.record(move |now, _| Some(LastRun { due_at, started_at: now, finished_at: None, failed: false }));
        let ((), result) = futures_util::future::join(started, dispatch).await;
        let (failed, error) = (result.is_err(), || result.as_ref().err().map(ToString::to_string));
        self.core.emit(|| TaskFinished { task: task.clone(), due_at, error: error() });
        self.record(move |now, run| {
            run.filter(|run| run.due_at == due_at).map(|run| LastRun { finished_at: Some(now), failed, ..run })
        })
        .await;
        Seat::release(seat).await;
        result
    }

    async fn record(&self, change: impl Fn(Timestamp, Option<LastRun>) -> Option<LastRun> + Send + 'static) {
        let Some(store) = &self.core.stores.shared else { return };
        let record = move |now, run| (change(now, run).map_or(Edit::Keep, |run| Edit::Put(run, FOR_GOOD)), ());
        if let Err(error) = store.update(&LastRun::entry(&self.stamp.task), record).await {
            tracing::warn!(task = self.stamp.task, %error, "cannot record a task's run");
        }
    }
}
