//! Recurring messages that are added and removed while the application runs. The store keeps them.

use std::sync::Arc;
use std::time::Duration;

use msgq_trigger::Missed;

use super::{Definition, LastRun, Schedule, Task, watch};
use crate::bus::Core;
use crate::flow::control::Orders;
use crate::message::{Error, IntoTimestamp, MAX_DELAY, Message, Result};
use crate::store::{Edit, FOR_GOOD, digest};

/// A message to send again and again. Give it to [`Messenger::schedule`](crate::Messenger::schedule).
#[must_use = "it recurs only once it is added to a schedule"]
pub struct RecurringMessage(pub(crate) Result<Definition>);

impl RecurringMessage {
    /// Sends `message` at the times of a cron expression.
    pub fn cron(name: impl Into<String>, expression: impl Into<String>, message: impl Message) -> Self {
        Self::new(Definition::new(name.into(), false, expression.into()), &message)
    }

    /// Sends `message` at an interval, such as `10s` or `1 day`, counted from when it is added.
    pub fn every(name: impl Into<String>, interval: impl Into<String>, message: impl Message) -> Self {
        Self::new(Definition::new(name.into(), true, interval.into()), &message)
    }

    fn new<M: Message>(definition: Definition, message: &M) -> Self {
        let stored = &M::message_type().stored;
        let json = stored.json.and_then(|codec| (codec.encode)(message).ok());
        let json = json.ok_or_else(|| Error::Usage(format!("`{}` has no JSON form, so it cannot recur", stored.name)));
        Self(json.map(|json| Definition { message: Some((stored.name.into(), json)), ..definition }))
    }

    fn set(mut self, set: impl FnOnce(&mut Definition)) -> Self {
        _ = self.0.as_mut().map(set);
        self
    }

    /// The zone of its times, such as `Europe/Berlin`. The default is UTC.
    pub fn timezone(self, name: impl Into<String>) -> Self {
        self.set(|task| task.timezone = Some(name.into()))
    }

    /// The earliest run. An interval counts from it.
    pub fn from(self, time: impl IntoTimestamp) -> Self {
        self.set(|task| task.from = Some(time.into_timestamp().to_string()))
    }

    /// No run is at or after this.
    pub fn until(self, time: impl IntoTimestamp) -> Self {
        self.set(|task| task.until = Some(time.into_timestamp().to_string()))
    }

    /// Delays each run by up to this long.
    pub fn jitter(self, most: Duration) -> Self {
        self.set(|task| task.jitter = most.min(MAX_DELAY))
    }

    /// What becomes of missed runs. By default the latest is made up.
    pub fn missed(self, missed: Missed) -> Self {
        self.set(|task| task.catch_up = missed.count())
    }

    /// Lets a run start while an earlier one has not ended.
    pub fn overlap(self) -> Self {
        self.set(|task| task.overlap = true)
    }

    /// Sends it to this transport instead of its route.
    pub fn transport(self, name: impl Into<String>) -> Self {
        self.set(|task| task.transport = Some(name.into()))
    }

    /// Handles it on this bus instead of the default one.
    pub fn bus(self, name: impl Into<String>) -> Self {
        self.set(|task| task.bus = Some(name.into()))
    }
}

impl Schedule {
    fn prefix(&self) -> String {
        format!("recurring/{}/", digest(&[&self.name]))
    }

    fn entry(&self, name: &str) -> String {
        self.prefix() + &digest(&[name])
    }

    /// The declared tasks, then those in the store that this program can read.
    pub(crate) async fn tasks(&self) -> Result<Vec<Arc<Task>>> {
        let mut added = self.store.scan::<Definition>(&self.prefix()).await?;
        added.sort_by(|first, second| first.name.cmp(&second.name));
        let read = |definition: Definition| {
            let name = definition.name.clone();
            let task = Task::new(&self.name, definition, &self.messages);
            task.inspect_err(|(_, why)| tracing::warn!(?name, "left a recurring message to other workers: {why}")).ok()
        };
        Ok(self.declared.iter().cloned().chain(added.into_iter().filter_map(read)).collect())
    }

    /// Replaces one of the same name, which keeps its rhythm if its trigger is the same.
    pub(crate) async fn add(&self, core: &Arc<Core>, definition: Definition) -> Result<()> {
        let (entry, name) = (self.entry(&definition.name), definition.name.clone());
        let refuse = |why| Error::Usage(format!("cannot add `{}`: {why}", crate::message::text::printable(&name)));
        let task = Task::new(&self.name, definition.clone(), &self.messages).map_err(|(_, why)| refuse(why))?;
        task.check(core).map_err(refuse)?;
        self.endpoint.encode(&task.envelope(core.clock.now())?)?;

        let times = |task: &Definition| {
            (task.is_periodic, task.trigger.clone(), task.timezone.clone(), task.from.clone(), task.until.clone())
        };
        let add = move |now, old: Option<Definition>| {
            let (kept, replaced) = match old {
                Some(old) if times(&old) == times(&definition) => (old.added_at, None),
                other => (None, other),
            };
            (Edit::Put(Definition { added_at: kept.or(Some(now)), ..definition.clone() }, FOR_GOOD), replaced)
        };
        let replaced = self.store.update(&entry, add).await?;
        self.announce(replaced).await
    }

    pub(crate) async fn has_added(&self, name: &str) -> Result<bool> {
        Ok(self.store.get::<Definition>(&self.entry(name)).await?.is_some())
    }

    /// Tells whether there was one of that name.
    pub(crate) async fn remove(&self, name: &str) -> Result<bool> {
        let removed = self.store.update(&self.entry(name), |_, old: Option<Definition>| (Edit::Remove, old)).await?;
        let was_there = removed.is_some();
        self.announce(removed).await?;
        if was_there {
            self.store.remove(&LastRun::entry(name)).await?;
        }
        Ok(was_there)
    }

    /// Makes workers read the schedules again, and forgets how far a former definition had come.
    async fn announce(&self, former: Option<Definition>) -> Result<()> {
        Orders::give(&self.store, |orders| orders.schedules += 1).await?;
        match former.and_then(|former| Task::new(&self.name, former, &self.messages).ok()) {
            Some(task) => self.store.remove(&watch::entry(&task)).await,
            None => Ok(()),
        }
    }
}
