//! lapin with no queue library above it, on the same queue as msgq's and with the same guarantees.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::message::Delivery;
use lapin::options::{
    BasicAckOptions, BasicConsumeOptions, BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions,
};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Confirmation, Consumer, ExchangeKind};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::amqp::Amqp;
use super::msgq::Format;
use super::{Job, NAME, OnJob, System};

const CONFIRMS_IN_FLIGHT: usize = 2_048;
const PREFETCH: u16 = 2_048;
/// Less than the prefetch, so that the broker sends more while a run is handled.
const LONGEST_RUN: usize = PREFETCH as usize / 4;
const PERSISTENT: u8 = 2;

/// Those who wait for a reply, by correlation id.
type Callers = Arc<Mutex<HashMap<ShortString, oneshot::Sender<Vec<u8>>>>>;

/// Like msgq, it has one connection for each direction, so that a throttled publisher holds up no acknowledgement.
pub struct BareLapin {
    publishing: Amqp,
    consuming: Amqp,
    /// Replies are not confirmed.
    replying: Channel,
    reply_queue: ShortString,
    callers: Callers,
}

impl BareLapin {
    /// Creates an empty queue, deleting any that an earlier run left behind.
    pub async fn open(url: &str, format: Format) -> Result<Self> {
        let (publishing, consuming) = (Amqp::connect(url).await?, Amqp::connect(url).await?);
        consuming.clear().await?;
        declare(&consuming.channel, format).await?;
        publishing.channel.confirm_select(Default::default()).await?;
        let replying = publishing.connection.create_channel().await?;

        let (channel, callers) = (&consuming.channel, Callers::default());
        let queue = channel.queue_declare("".into(), QueueDeclareOptions::exclusive(), Default::default()).await?;
        let (reply_queue, no_ack) = (queue.name().clone(), BasicConsumeOptions { no_ack: true, ..Default::default() });
        let replies = channel.basic_consume(reply_queue.clone(), "".into(), no_ack, Default::default()).await?;
        tokio::spawn(hand_over(replies, Arc::clone(&callers)));
        Ok(Self { publishing, consuming, replying, reply_queue, callers })
    }

    async fn publish(&self, job: Job, properties: BasicProperties) -> Result<()> {
        // The broker is the limit, and its work depends on what a message carries. So this carries what msgq's does.
        let (id, text) = (format!("{:036}", job.id), |text: &str| AMQPValue::LongString(text.into()));
        let properties = properties
            .with_headers(table([("type", text("Job")), ("msgq", text(&format!("1 {id}")))]))
            .with_message_id(id.into())
            .with_timestamp(UNIX_EPOCH.elapsed()?.as_secs())
            .with_content_type("application/json".into());
        let (body, mandatory) = (serde_json::to_vec(&job)?, BasicPublishOptions { mandatory: true, immediate: false });
        let sent = self.publishing.channel.basic_publish(NAME.into(), "".into(), mandatory, &body, properties).await?;
        // A message that no queue took is acknowledged too, but comes back with it.
        ensure!(matches!(sent.await?, Confirmation::Ack(None)), "the broker did not take a message");
        Ok(())
    }

    async fn handle(&self, delivery: &Delivery, on_job: &OnJob) -> Result<()> {
        let Job { id, .. } = serde_json::from_slice(&delivery.data)?;
        on_job(id);
        if let (Some(queue), Some(request)) = (delivery.properties.reply_to(), delivery.properties.correlation_id()) {
            let (body, properties) =
                (serde_json::to_vec(&id)?, BasicProperties::default().with_correlation_id(request.clone()));
            self.replying.basic_publish("".into(), queue.clone(), Default::default(), &body, properties).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl System for BareLapin {
    async fn enqueue(&self, job: Job) -> Result<()> {
        self.publish(job, BasicProperties::default().with_delivery_mode(PERSISTENT)).await
    }

    async fn enqueue_bulk(&self, jobs: Vec<Job>) -> Result<()> {
        stream::iter(jobs).map(Ok).try_for_each_concurrent(CONFIRMS_IN_FLIGHT, |job| self.enqueue(job)).await
    }

    async fn ask(&self, job: Job) -> Result<u64> {
        let (request, (caller, reply)) = (ShortString::from(job.id.to_string()), oneshot::channel());
        self.callers.lock().unwrap().insert(request.clone(), caller);
        let properties =
            BasicProperties::default().with_reply_to(self.reply_queue.clone()).with_expiration("30000".into());
        self.publish(job, properties.with_correlation_id(request)).await?;
        Ok(serde_json::from_slice(&reply.await?)?)
    }

    async fn work(&self, on_job: OnJob, stop: CancellationToken) -> Result<()> {
        let channel = self.consuming.connection.create_channel().await?;
        channel.basic_qos(PREFETCH, Default::default()).await?;
        let consumer = channel.basic_consume(NAME.into(), "".into(), Default::default(), Default::default()).await?;
        let mut runs = pin!(consumer.try_ready_chunks(LONGEST_RUN).take_until(stop.cancelled()));
        while let Some(run) = runs.try_next().await? {
            // Together, because each reply waits for lapin's I/O thread.
            try_join_all(run.iter().map(|delivery| self.handle(delivery, &on_job))).await?;
            channel.basic_ack(run[run.len() - 1].delivery_tag, BasicAckOptions { multiple: true }).await?;
        }
        Ok(channel.close(200, "".into()).await?)
    }

    async fn unacknowledged(&self) -> Result<u64> {
        self.consuming.ready().await
    }

    fn hides_deliveries(&self) -> bool {
        true
    }

    async fn close(&self) -> Result<()> {
        self.consuming.clear().await?;
        self.publishing.connection.close(200, "".into()).await?;
        Ok(self.consuming.connection.close(200, "".into()).await?)
    }
}

fn table<const N: usize>(entries: [(&str, AMQPValue); N]) -> FieldTable {
    BTreeMap::from(entries.map(|(name, value)| (ShortString::from(name), value))).into()
}

async fn declare(channel: &Channel, format: Format) -> Result<()> {
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    channel.exchange_declare(NAME.into(), ExchangeKind::Fanout, durable, Default::default()).await?;
    let arguments = match format {
        Format::Native => table([
            ("x-queue-type", AMQPValue::LongString("classic".into())),
            ("x-max-priority", AMQPValue::LongInt(9)),
        ]),
        Format::Symfony => FieldTable::default(),
    };
    channel.queue_declare(NAME.into(), QueueDeclareOptions { durable: true, ..Default::default() }, arguments).await?;
    Ok(channel.queue_bind(NAME.into(), NAME.into(), "".into(), Default::default(), Default::default()).await?)
}

/// Gives each reply to its caller, until the connection closes.
async fn hand_over(mut replies: Consumer, callers: Callers) {
    while let Some(Ok(reply)) = replies.next().await {
        let request = reply.properties.correlation_id().as_ref();
        if let Some(caller) = request.and_then(|request| callers.lock().unwrap().remove(request)) {
            _ = caller.send(reply.data);
        }
    }
}
