//! Request and reply, by plain `reply_to` and `correlation_id`.

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Consumer};
use parking_lot::Mutex;

use super::broker::{Broker, all_in_order, failure, short};
use super::topology::table;
use super::{AmqpTransport, bundle, wire};
use crate::serializer::Encoded;
use crate::transport::{
    BackendError, BackendResult, Capabilities, Inbox, Outgoing, Receiver, Replacement, ReplySource, Transport,
};

/// The most messages to hand over at once.
const BATCH: usize = 1024;

/// Some caller's reply queue. It is only ever sent to.
pub(super) struct ReplyQueue {
    pub address: String,
    pub through: AmqpTransport,
}

impl ReplyQueue {
    pub fn of(replacement: &Replacement) -> Option<&Self> {
        (replacement.target.as_deref()? as &dyn Any).downcast_ref()
    }
}

#[async_trait]
impl Transport for ReplyQueue {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    async fn send(&self, messages: &[Outgoing]) -> Vec<BackendResult<()>> {
        let replies: Vec<_> = messages.iter().map(|message| (&*self.address, message)).collect();
        vec![send(&self.through.publisher.broker, &replies).await; messages.len()]
    }

    fn receiver(&self) -> Box<dyn Receiver> {
        AmqpTransport { queues: [self.address.clone()].into(), ..self.through.clone() }.receiver()
    }
}

/// Nothing waits for the broker: a caller that is gone needs no reply, and one that loses its reply times out.
pub(super) async fn send(broker: &Broker, replies: &[(&str, &Outgoing)]) -> BackendResult<()> {
    let (channel, frame_max) = broker.replying_channel().await?;
    let send = async |(address, message): &(&str, Cow<'_, Outgoing>)| {
        let wire::Wire { properties, headers, body } = wire::write(message, frame_max, true)?;
        let properties = if headers.inner().is_empty() { properties } else { properties.with_headers(headers) };
        channel.basic_publish("".into(), short(address)?, Default::default(), &body, properties).await.map_err(failure)
    };
    all_in_order(bundle::pack(replies).iter().map(send)).await.into_iter().try_for_each(|sent| sent.map(drop))
}

/// The one inbox of this process on a broker.
pub(super) fn inbox(broker: &Arc<Broker>) -> Arc<Inbox> {
    let mut shared = broker.inbox.lock();
    shared.upgrade().unwrap_or_else(|| {
        let (address, (channel, consumer, opening)) = (Inbox::new_address(), Default::default());
        let inbox = Inbox::new(
            address.clone(),
            Arc::new(Source { broker: Arc::clone(broker), address, channel, consumer, opening }),
        );
        *shared = Arc::downgrade(&inbox);
        inbox
    })
}

/// An exclusive queue, which goes away with its connection and is declared again under the same name.
struct Source {
    broker: Arc<Broker>,
    address: String,
    channel: Mutex<Option<Channel>>,
    consumer: Mutex<Option<Consumer>>,
    opening: tokio::sync::Mutex<()>,
}

impl Source {
    fn is_open(&self) -> bool {
        self.channel.lock().as_ref().is_some_and(|channel| channel.status().connected())
    }

    async fn open(&self) -> BackendResult<()> {
        let _one_at_a_time = self.opening.lock().await;
        if self.is_open() {
            return Ok(());
        }
        let (channel, name) = (self.broker.consuming_channel().await?, short(&self.address)?);
        let arguments = table([("x-queue-type", AMQPValue::LongString("classic".into()))]);
        channel.queue_declare(name.clone(), QueueDeclareOptions::exclusive(), arguments).await.map_err(failure)?;
        let options = BasicConsumeOptions { no_ack: true, ..BasicConsumeOptions::default() };
        *self.consumer.lock() =
            Some(channel.basic_consume(name, "".into(), options, FieldTable::default()).await.map_err(failure)?);
        *self.channel.lock() = Some(channel);
        Ok(())
    }

    /// `None` once the consumer has ended.
    async fn pushed(&self) -> Option<Encoded> {
        let poll = |context: &mut std::task::Context<'_>| {
            self.consumer.lock().as_mut().map_or(None.into(), |consumer| consumer.poll_next_unpin(context))
        };
        std::future::poll_fn(poll).await?.ok().map(wire::read)
    }
}

#[async_trait]
impl ReplySource for Arc<Source> {
    fn prepare(&self) -> Option<BoxFuture<'static, BackendResult<()>>> {
        let source = (!self.is_open()).then(|| Self::clone(self))?;
        Some(Box::pin(async move { source.open().await }))
    }

    async fn next(&self) -> BackendResult<Vec<Encoded>> {
        self.open().await?;
        let Ok(first) = tokio::time::timeout(Duration::from_secs(1), self.pushed()).await else {
            return Ok(Vec::new());
        };
        let Some(first) = first else {
            *self.channel.lock() = None;
            return Err(BackendError::unavailable("the reply queue was closed"));
        };
        let messages = std::iter::once(first).chain(std::iter::from_fn(|| self.pushed().now_or_never()?));
        Ok(messages.take(BATCH).flat_map(bundle::unpack).collect())
    }
}
