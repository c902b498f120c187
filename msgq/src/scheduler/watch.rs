//! Decides when one task's next tick is sent, and sends it.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::run::{self, LastRun};
use super::{Schedule, Task};
use crate::bus::Core;
use crate::message::{Due, MessageId, Result};
use crate::store::{Edit, FOR_GOOD, SharedStore};

/// How long a worker that dies while sending a tick delays it.
const RESERVATION: Duration = Duration::from_secs(5);
/// How soon to look again at a tick that could not be sent.
const RECHECK: Duration = Duration::from_secs(1);
const GLANCE: Duration = Duration::from_millis(20);
/// A tick that a crash or an outage holds up for this long, or for two leases, is late but not missed.
const LATE: Duration = Duration::from_mins(1);

/// What the store keeps for each task.
#[derive(Serialize, Deserialize)]
struct State {
    /// When it was first seen. An interval counts from here, so restarts do not reset it.
    anchor: Timestamp,
    /// Every tick up to this time is sent or skipped.
    last: Timestamp,
    sent_at: Option<Timestamp>,
    /// Unsent ticks up to this time were watched by some worker, so one that starts must not count them as missed.
    owed_until: Option<Timestamp>,
    /// Who is sending the next tick, and until when.
    reserved: Option<(MessageId, Timestamp)>,
}

/// One worker's watch on one task.
pub(super) struct Watch {
    pub task: Arc<Task>,
    /// When to look again, by this machine's clock.
    pub next: Timestamp,
    /// A tick is due, and waits for the one before it.
    pub is_behind: bool,
    /// By the store's clock. Ticks before it were missed, as far as this worker knows.
    since: Option<Timestamp>,
    owner: MessageId,
}

enum Step {
    Send(Timestamp),
    Until(Timestamp),
    Behind(Duration),
}

/// What is known before the task's state is read.
struct Facts {
    task: Arc<Task>,
    owner: MessageId,
    since: Option<Timestamp>,
    late: Duration,
    running_for: Option<Duration>,
    last_run: Option<LastRun>,
}

pub(super) fn entry(task: &Task) -> String {
    format!("schedule/{}", task.id)
}

/// The time from which the task's interval counts, if a worker has seen it.
pub(crate) async fn anchor(store: &SharedStore, task: &Task) -> Result<Option<Timestamp>> {
    Ok(store.get::<State>(&entry(task)).await?.map(|state| state.anchor).or(task.definition.added_at))
}

impl Watch {
    pub fn new(task: Arc<Task>) -> Self {
        Self { task, next: Timestamp::MIN, is_behind: false, since: None, owner: MessageId::generate() }
    }

    /// Sends one tick if it is due and nobody else has, and notes when to look again.
    pub async fn look(mut self, core: &Arc<Core>, schedule: &Schedule) -> Self {
        if let Err(error) = self.try_look(core, schedule).await {
            tracing::warn!(task = self.task.name(), %error, "cannot send a tick; trying again");
            (self.next, self.is_behind) = (core.clock.after(RECHECK), true);
        }
        self
    }

    async fn try_look(&mut self, core: &Arc<Core>, Schedule { store, endpoint, .. }: &Schedule) -> Result<()> {
        let (task, owner, entry) = (Arc::clone(&self.task), self.owner, entry(&self.task));
        let (running_for, last_run) = if task.definition.overlap {
            (None, None)
        } else {
            // In this order, since a run is recorded before its seat is freed.
            let seats = run::seats(store, task.name());
            futures_util::future::try_join(seats.held_for(), LastRun::read(store, task.name())).await?
        };
        let late = endpoint.capabilities.lease.map_or(LATE, |lease| LATE.max(lease.saturating_mul(2)));
        let (facts, clock) = (
            Facts { task: Arc::clone(&task), owner, since: self.since, late, running_for, last_run },
            core.clock.clone(),
        );
        let decide = move |now, state| {
            let (edit, step) = facts.decide(now, state);
            (edit, (step, now, clock.now()))
        };
        let (step, now, local) = store.update(&entry, decide).await?;
        self.since.get_or_insert(now);
        self.is_behind = !matches!(step, Step::Until(_));
        let next = match step {
            Step::Until(time) => time,
            Step::Behind(wait) => Due::After(wait).from(now),
            Step::Send(due_at) => {
                task.send(core, endpoint, due_at, task.jitter(due_at)).await?;
                let confirm = move |now, state: Option<State>| {
                    let Some(mut state) = state else { return (Edit::Keep, now) };
                    (state.last, state.sent_at) = (state.last.max(due_at), Some(now));
                    state.reserved.take_if(|(holder, _)| *holder == owner);
                    let next = task.trigger.runs_after(state.last, state.anchor).next();
                    (Edit::Put(state, FOR_GOOD), next.unwrap_or(Timestamp::MAX))
                };
                let next = store.update(&entry, confirm).await?;
                self.is_behind = next <= now;
                next.max(now)
            }
        };
        self.next = local.checked_add(now.duration_until(next)).unwrap_or(Timestamp::MAX);
        Ok(())
    }
}

impl Facts {
    fn decide(&self, now: Timestamp, stored: Option<State>) -> (Edit<State>, Step) {
        let Task { trigger, definition, .. } = &*self.task;
        if stored.is_none() && self.since.is_some() && definition.added_at.is_some() {
            // It has been removed, and this worker is about to hear of it.
            return (Edit::Keep, Step::Until(Timestamp::MAX));
        }
        let (is_new, anchor) = (stored.is_none(), definition.added_at.unwrap_or(now));
        let mut state =
            stored.unwrap_or(State { anchor, last: anchor, sent_at: None, owed_until: None, reserved: None });
        let anchor = state.anchor;
        let after = |time| trigger.runs_after(time, anchor).next().unwrap_or(Timestamp::MAX);

        let first = after(state.last);
        if let Some(step) = self.wait(now, &state, first, after) {
            return (if is_new { Edit::Put(state, FOR_GOOD) } else { Edit::Keep }, step);
        }
        let since = if Some(first) <= state.owed_until { Timestamp::MIN } else { self.since.unwrap_or(now) };
        let (missed_until, catch_up) = (self.missed_until(now, since, anchor), definition.catch_up as usize);
        let made_up = || (catch_up > 0).then(|| trigger.recent(catch_up, state.last, missed_until, anchor)).flatten();
        let due_at = if first > missed_until { first } else { made_up().unwrap_or_else(|| after(missed_until)) };
        if due_at > now {
            return (Edit::Put(State { last: missed_until, ..state }, FOR_GOOD), Step::Until(due_at));
        }
        if due_at > first {
            // The missed ones are settled now, or the next look would take them for owed.
            state.last = due_at.checked_sub(Duration::from_nanos(1)).unwrap_or(state.last);
        }
        (state.reserved, state.owed_until) = (Some((self.owner, Due::After(RESERVATION).from(now))), Some(now));
        (Edit::Put(state, FOR_GOOD), Step::Send(due_at))
    }

    /// Why the tick at `first` cannot be sent yet.
    fn wait(
        &self,
        now: Timestamp,
        state: &State,
        first: Timestamp,
        after: impl Fn(Timestamp) -> Timestamp,
    ) -> Option<Step> {
        if first > now {
            return Some(Step::Until(first));
        }
        if let Some((_, until)) = state.reserved.filter(|(holder, until)| *holder != self.owner && *until > now) {
            return Some(Step::Until(after(first).max(Due::After(GLANCE).from(now)).min(until)));
        }
        if let Some(time) = self.running_for {
            return Some(Step::Behind((time / 4).clamp(GLANCE, RECHECK)));
        }
        // Runs keep their order if each tick gets a moment to start before the next is sent.
        let is_fresh = state.sent_at.is_some_and(|time| now < Due::After(RECHECK).from(time));
        let has_started = self.last_run.as_ref().is_some_and(|run| run.due_at >= state.last);
        (!self.task.definition.overlap && is_fresh && !has_started).then_some(Step::Behind(GLANCE))
    }

    /// Ticks up to this time were missed: nobody watched, or one run outlasted more of them than are made up.
    fn missed_until(&self, now: Timestamp, since: Timestamp, anchor: Timestamp) -> Timestamp {
        let Task { trigger, definition, .. } = &*self.task;
        let unwatched = since.max(now.checked_sub(self.late).unwrap_or(Timestamp::MIN));
        let busy = self.last_run.as_ref().and_then(|run| {
            let one_too_many = trigger.runs_after(run.started_at, anchor).nth(definition.catch_up as usize)?;
            run.finished_at.filter(|end| one_too_many <= *end)
        });
        busy.map_or(unwatched, |busy| busy.max(unwatched))
    }
}
