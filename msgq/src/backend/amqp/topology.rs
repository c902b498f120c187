//! A transport's exchange and queues, and declaring them. What exists already is used as it is.

use std::time::Duration;

use lapin::options::{ExchangeBindOptions, ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::protocol::AMQPSoftError;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, ExchangeKind};

use super::broker::{Broker, failure, short, soft_error};
use crate::message::stamp::PriorityStamp;
use crate::transport::{BackendError, BackendResult};

#[derive(Clone)]
pub(super) struct Topology {
    /// The transport's name.
    pub transport: String,
    pub exchange: Exchange,
    pub queues: Vec<Queue>,
    pub delay_prefix: String,
    /// PHP may consume it too.
    pub is_shared: bool,
    pub auto_setup: bool,
    pub confirm_timeout: Duration,
}

#[derive(Clone)]
pub(super) struct Exchange {
    /// Empty for the default exchange, which routes by queue name.
    pub name: String,
    pub kind: ExchangeKind,
    pub flags: Flags,
    pub default_key: String,
    pub arguments: FieldTable,
    /// Exchanges that feed it.
    pub sources: Vec<(String, Binding)>,
}

#[derive(Clone)]
pub(super) struct Queue {
    pub name: String,
    pub flags: Flags,
    binding: Binding,
    arguments: FieldTable,
    /// Those that the file gives.
    own: FieldTable,
}

#[derive(Clone)]
pub(super) struct Binding {
    pub keys: Vec<String>,
    pub arguments: FieldTable,
}

#[derive(Clone, Copy)]
pub(super) struct Flags {
    pub durable: bool,
    pub passive: bool,
    pub exclusive: bool,
    pub auto_delete: bool,
}

const DURABLE: Flags = Flags { durable: true, passive: false, exclusive: false, auto_delete: false };

pub(super) fn table<const N: usize>(entries: [(&'static str, AMQPValue); N]) -> FieldTable {
    entries.into_iter().map(|(name, value)| (name.into(), value)).collect::<std::collections::BTreeMap<_, _>>().into()
}

pub(super) fn string(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

impl Binding {
    pub fn by(arguments: FieldTable) -> Self {
        Self { keys: vec![String::new()], arguments }
    }

    pub async fn bind_queue(&self, channel: &Channel, queue: &str, exchange: &str) -> BackendResult<()> {
        for key in &self.keys {
            let options = QueueBindOptions::default();
            channel
                .queue_bind(short(queue)?, short(exchange)?, short(key)?, options, self.arguments.clone())
                .await
                .map_err(failure)?;
        }
        Ok(())
    }

    pub async fn bind_exchange(&self, channel: &Channel, to: &str, from: &str) -> BackendResult<()> {
        for key in &self.keys {
            let options = ExchangeBindOptions::default();
            channel
                .exchange_bind(short(to)?, short(from)?, short(key)?, options, self.arguments.clone())
                .await
                .map_err(failure)?;
        }
        Ok(())
    }
}

impl Exchange {
    pub fn plain(name: &str) -> Self {
        let (default_key, arguments, sources) = Default::default();
        Self { name: name.into(), kind: ExchangeKind::Fanout, flags: DURABLE, default_key, arguments, sources }
    }

    pub fn is_fanout(&self) -> bool {
        !self.name.is_empty() && self.kind == ExchangeKind::Fanout
    }

    pub async fn declare(&self, broker: &Broker) -> BackendResult<()> {
        let Flags { durable, passive, auto_delete, .. } = self.flags;
        let (channel, name) = (broker.consuming_channel().await?, short(&self.name)?);
        let options = ExchangeDeclareOptions { durable, passive, auto_delete, ..ExchangeDeclareOptions::default() };
        match channel.exchange_declare(name.clone(), self.kind.clone(), options, self.arguments.clone()).await {
            Err(error) if is_different(&error) => {
                let (channel, passive) =
                    (broker.consuming_channel().await?, ExchangeDeclareOptions { passive: true, ..options });
                channel
                    .exchange_declare(name, self.kind.clone(), passive, FieldTable::default())
                    .await
                    .map_err(|_| BackendError::misconfigured(error))
            }
            declared => declared.map_err(failure),
        }
    }
}

impl Queue {
    pub fn plain(name: &str) -> Self {
        Self::with(name, FieldTable::default())
    }

    pub fn with(name: &str, arguments: FieldTable) -> Self {
        Self::new(name.into(), DURABLE, Binding::by(FieldTable::default()), arguments)
    }

    pub fn new(name: String, flags: Flags, binding: Binding, own: FieldTable) -> Self {
        let mut arguments = match own.inner().get("x-queue-type").is_some_and(|kind| *kind != string("classic")) {
            // From RabbitMQ 4 on, a quorum queue would drop a message after 20 deliveries. Before, -1 is not allowed.
            true => table([("x-delivery-limit", AMQPValue::LongInt(i32::MAX))]),
            false => table([
                ("x-queue-type", string("classic")),
                ("x-max-priority", AMQPValue::LongInt(PriorityStamp::MAX.into())),
            ]),
        };
        own.inner().iter().for_each(|(name, value)| _ = arguments.insert(name.clone(), value.clone()));
        Self { name, flags, binding, arguments, own }
    }

    /// With no arguments of msgq's, which would make PHP's declaration of the queue fail.
    pub fn without_defaults(self) -> Self {
        Self { arguments: self.own.clone(), ..self }
    }

    pub fn is_quorum(&self) -> bool {
        self.own.inner().get("x-queue-type") == Some(&string("quorum"))
    }

    pub fn has_priorities(&self) -> bool {
        self.arguments.contains_key("x-max-priority")
    }

    /// Returns the broker's words on how a queue that exists differs from this one.
    pub async fn declare(&self, broker: &Broker) -> BackendResult<Option<String>> {
        let Flags { durable, passive, exclusive, auto_delete } = self.flags;
        let (channel, options) = (
            broker.consuming_channel().await?,
            QueueDeclareOptions { durable, passive, exclusive, auto_delete, nowait: false },
        );
        match channel.queue_declare(short(&self.name)?, options, self.arguments.clone()).await {
            Err(error) if is_different(&error) => match count(&broker.consuming_channel().await?, &self.name).await {
                Ok(_) => Ok(Some(error.to_string())),
                Err(_) => Err(BackendError::misconfigured(error)),
            },
            declared => declared.map(|_| None).map_err(failure),
        }
    }
}

/// The broker will not take the declaration. That is no matter if the thing exists.
fn is_different(error: &lapin::Error) -> bool {
    matches!(soft_error(error), Some(AMQPSoftError::PRECONDITIONFAILED | AMQPSoftError::ACCESSREFUSED))
}

/// How many messages are ready.
pub(super) async fn count(channel: &Channel, queue: &str) -> BackendResult<u32> {
    let declared =
        channel.queue_declare(short(queue)?, QueueDeclareOptions::default().passive(), FieldTable::default()).await;
    declared.map(|queue| queue.message_count()).map_err(|error| match soft_error(&error) {
        // A queue whose node is down gives the same code.
        Some(AMQPSoftError::NOTFOUND) if error.to_string().contains("no queue") => BackendError::misconfigured(
            format!("queue `{queue}` does not exist; run `setup-transports`, or turn on `auto_setup`"),
        ),
        _ => failure(error),
    })
}

impl Topology {
    pub async fn declare(&self, broker: &Broker) -> BackendResult<()> {
        let (exchange, channel) = (&self.exchange, broker.consuming_channel().await?);
        if !exchange.name.is_empty() {
            exchange.declare(broker).await?;
        }
        for (source, binding) in &exchange.sources {
            binding.bind_exchange(&channel, &exchange.name, source).await?;
        }
        for queue in &self.queues {
            queue.declare(broker).await?;
            if !exchange.name.is_empty() {
                queue.binding.bind_queue(&channel, &queue.name, &exchange.name).await?;
            }
        }
        Ok(())
    }

    /// Why a priority might be ignored. AMQP tells a queue's arguments only by refusing others.
    pub async fn lack_of_priorities(&self, broker: &Broker) -> BackendResult<Option<String>> {
        for queue in &self.queues {
            count(&broker.consuming_channel().await?, &queue.name).await?;
            let (name, difference) = (&queue.name, queue.declare(broker).await?.unwrap_or_default());
            if (difference.contains("'x-max-priority'") && difference.contains("current is none"))
                || difference.contains("quorum")
            {
                return Ok(Some(format!(
                    "queue `{name}` has no priorities; remove `.priority`, or declare it anew with `x-max-priority`"
                )));
            }
            // The broker names only the first argument that differs, and compares these before the priorities.
            let earlier = ["'x-expires", "'x-message-ttl", "'x-dead-letter", "'x-max-length", "'x-max-in-memory"];
            if earlier.iter().any(|argument| difference.contains(argument)) {
                return Ok(Some(format!(
                    "cannot tell whether queue `{name}` has priorities; list all its arguments under `queues.{name}.arguments`"
                )));
            }
        }
        Ok(None)
    }

    /// One plain queue of the same type, reached through the default exchange.
    pub fn for_failures(&self) -> Self {
        let first = self.queues.first();
        let name = format!("{}_failed", first.map_or(&self.exchange.name, |queue| &queue.name));
        let kind = first.and_then(|queue| queue.arguments.inner().get("x-queue-type")).cloned();
        let queue = Queue::with(&name, kind.map(|kind| table([("x-queue-type", kind)])).unwrap_or_default());
        let exchange = Exchange { default_key: name, ..Exchange::plain("") };
        Self {
            transport: format!("{}_failed", self.transport),
            exchange,
            queues: vec![queue],
            is_shared: false,
            ..self.clone()
        }
    }
}
