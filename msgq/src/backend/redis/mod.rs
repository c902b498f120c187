//! Redis Streams, with a consumer group.
//!
//! A claim is an entry in the group's pending list under a worker's own consumer, and its lease is
//! how long that entry has been idle. A queue has one stream for each priority and a sorted set of
//! delayed messages, all in one cluster slot.

mod browser;
mod entry;
mod receiver;
mod server;
mod settings;
mod settle;
mod store;

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use redis::Cmd;
use server::Server;
use settings::QueueOptions;

use super::Opened;
use crate::message::stamp::PriorityStamp;
use crate::transport::{
    BackendResult, Browser, Capabilities, Due, Inbox, InvalidSetting, Outgoing, REPLY_PREFIX, Receiver, Stats,
    Transport, TransportSettings,
};

/// How long a reply stream outlives its last use.
const REPLY_LIFETIME: Duration = Duration::from_secs(60);

/// Lua that every script about a queue starts with.
macro_rules! script {
    ($file:literal) => {
        concat!(include_str!("lua/common.lua"), include_str!(concat!("lua/", $file)))
    };
}
use script;

/// The servers in use. Transports on one share its connection, and can share a script.
#[derive(Default)]
pub(crate) struct Servers(HashMap<settings::Address, Arc<Server>>);

impl Servers {
    pub(super) fn open(&mut self, mut settings: TransportSettings) -> Result<Opened, InvalidSetting> {
        let (address, stream, options) = settings::take(&mut settings)?;
        settings.finish()?;
        let server = self.0.entry(address.clone()).or_insert_with(|| Server::new(address));
        let queue = RedisQueue::new(server, &stream, options);
        Ok(Opened { store: Some(Arc::new(store::RedisStore(queue.clone()))), transport: Arc::new(queue) })
    }
}

#[derive(Clone)]
struct RedisQueue {
    server: Arc<Server>,
    /// The streams of priorities 0 to 9, the delayed messages, and a stream that only wakes workers.
    keys: Arc<[String]>,
    /// The start of a key in the same slot.
    slot: String,
    options: QueueOptions,
}

const DELAYED: usize = PriorityStamp::MAX as usize + 1;
const WAKE: usize = DELAYED + 1;

fn has_hash_tag(key: &str) -> bool {
    key.split_once('{').is_some_and(|(_, rest)| rest.find('}').is_some_and(|end| end > 0))
}

impl RedisQueue {
    fn new(server: &Arc<Server>, stream: &str, options: QueueOptions) -> Self {
        let slot = if has_hash_tag(stream) { stream.into() } else { format!("{{{stream}}}") };
        let streams = (1..=PriorityStamp::MAX).map(|priority| format!("{slot}:priority{priority}"));
        let delayed = if options.is_shared { format!("{stream}__queue") } else { format!("{slot}:delayed") };
        let keys = std::iter::once(stream.into()).chain(streams).chain([delayed, format!("{slot}:wake")]).collect();
        Self { server: Arc::clone(server), keys, slot, options }
    }

    fn of(transport: &dyn Transport) -> Option<&Self> {
        (transport as &dyn Any).downcast_ref()
    }

    /// A queue in the same slot, in msgq's own format. Where several groups read the stream, each has its own.
    fn beside(&self, name: &str) -> Self {
        let group = if self.options.delete_after_ack { String::new() } else { format!(":{}", self.options.group) };
        Self::new(
            &self.server,
            &format!("{}{group}:{name}", self.slot),
            QueueOptions { is_shared: false, delete_after_ack: true, ..self.options.clone() },
        )
    }

    /// A script with this queue's keys and settings, and then those of `others`.
    fn eval(&self, script: &str, others: &[&Self]) -> Cmd {
        let (queues, mut command) = (std::iter::once(self).chain(others.iter().copied()), redis::cmd("EVAL"));
        command.arg(script).arg(self.keys.len() * (1 + others.len()));
        queues.for_each(|queue| _ = command.arg(&*queue.keys));
        command.arg(&self.options.group).arg(self.lifetime());
        command
    }

    /// In milliseconds, or 0 for a queue that stays.
    fn lifetime(&self) -> u64 {
        if self.keys[0].starts_with(REPLY_PREFIX) { millis(REPLY_LIFETIME) } else { 0 }
    }

    /// The arguments of the Lua function `store`, after the first.
    fn write_message(&self, command: &mut Cmd, message: &Outgoing) {
        let (is_relative, due) = match message.due {
            Due::NOW => (1, 0),
            // One more makes up for the fraction that the server's clock drops.
            Due::After(delay) => (1, millis(delay) + 1),
            Due::At(time) => (0, time.as_millisecond().max(0).cast_unsigned() + 1),
        };
        let priority = if self.options.is_shared { 0 } else { message.priority.min(PriorityStamp::MAX) };
        let payload =
            entry::write(&message.encoded, self.options.is_shared, (message.due != Due::NOW).then_some(priority));
        command.arg(priority).arg(is_relative).arg(due).arg(self.lifetime()).arg(payload);
    }
}

/// Rounds up, and leaves room to add the present within Lua's exact integers.
fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX).min(1 << 45)
}

#[async_trait]
impl Transport for RedisQueue {
    fn capabilities(&self) -> Capabilities {
        Capabilities { priorities: !self.options.is_shared, lease: Some(self.options.lease), ..Capabilities::default() }
    }

    async fn send(&self, messages: &[Outgoing]) -> Vec<BackendResult<()>> {
        let mut pipeline = redis::Pipeline::with_capacity(messages.len());
        for message in messages {
            if message.due == Due::NOW && message.priority == 0 && self.lifetime() == 0 {
                let payload = entry::write(&message.encoded, self.options.is_shared, None);
                pipeline.cmd("XADD").arg(&self.keys[0]).arg("*").arg(entry::FIELD).arg(payload);
            } else {
                let mut command = self.eval(script!("send.lua"), &[]);
                self.write_message(&mut command, message);
                pipeline.add_command(command);
            }
        }
        self.server.run_each(&pipeline).await
    }

    fn receiver(&self) -> Box<dyn Receiver> {
        Box::new(receiver::RedisReceiver::new(self.clone()))
    }

    async fn setup(&self) -> BackendResult<()> {
        self.server.run(self.eval(script!("setup.lua"), &[]).arg(self.options.delete_after_ack)).await
    }

    async fn check(&self) -> BackendResult<Vec<String>> {
        self.stats().await?;
        // A managed service may forbid the question.
        let setting = async |name| {
            self.server
                .run::<HashMap<String, String>>(redis::cmd("CONFIG").arg("GET").arg(name))
                .await
                .ok()?
                .remove(name)
        };
        let warnings = [
            (
                setting("appendonly").await.is_some_and(|value| value == "no"),
                "appendonly is off, so it is not durable: a restart can lose messages",
            ),
            (
                setting("maxmemory-policy").await.is_some_and(|value| value.starts_with("allkeys")),
                "maxmemory-policy can evict a whole queue",
            ),
            (
                self.keys[0].parse::<u8>().is_ok(),
                "the DSN's path names the stream, not a database; for a database use `?dbindex=`",
            ),
        ];
        Ok(warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning.into()).collect())
    }

    async fn stats(&self) -> BackendResult<Stats> {
        let mut command = self.eval(script!("stats.lua"), &[]);
        command.arg(millis(self.options.lease)).arg(self.options.delete_after_ack);
        let (ready, delayed, in_flight, age): (i64, u64, u64, u64) = self.server.run(&command).await?;
        Ok(Stats {
            ready: ready.try_into().ok(),
            delayed: Some(delayed),
            in_flight: Some(in_flight),
            oldest_age: Some(Duration::from_millis(age)),
        })
    }

    fn browse(&self) -> Option<Box<dyn Browser>> {
        self.options.delete_after_ack.then(|| Box::new(browser::RedisBrowser::new(self.clone())) as _)
    }

    fn failure_queue(&self) -> Option<Arc<dyn Transport>> {
        Some(Arc::new(self.beside("failed")))
    }

    fn reply_queue(&self, address: &str) -> Option<Arc<dyn Transport>> {
        let options = QueueOptions { group: "msgq".into(), auto_setup: true, ..self.beside("").options };
        address.starts_with(REPLY_PREFIX).then(|| Arc::new(Self::new(&self.server, address, options)) as _)
    }

    fn inbox(&self) -> Option<Arc<Inbox>> {
        Inbox::on(self)
    }

    fn commits_with(&self, other: &dyn Transport) -> bool {
        let tag = |queue: &Self| queue.slot.split(['{', '}']).nth(1).map(str::to_owned);
        Self::of(other).is_some_and(|other| {
            Arc::ptr_eq(&self.server, &other.server) && (!self.server.is_cluster() || tag(self) == tag(other))
        })
    }

    fn is_same_queue(&self, other: &dyn Transport) -> bool {
        Self::of(other).is_some_and(|other| {
            Arc::ptr_eq(&self.server, &other.server)
                && self.keys[0] == other.keys[0]
                && self.options.group == other.options.group
        })
    }
}
