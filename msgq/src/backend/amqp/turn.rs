//! Taking turns across processes. The turn is being the only consumer of an empty queue, which ends with its channel.

use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::protocol::AMQPSoftError;
use lapin::{Channel, Consumer};

use super::broker::{Broker, short, soft_error};
use super::topology::{string, table};
use crate::transport::{BackendResult, Backoff};

pub(super) struct Turn {
    pub channel: Channel,
    _consumer: Consumer,
}

impl Turn {
    /// Waits for the turn. A login that may not declare the queue `name` goes without.
    pub async fn take(broker: &Broker, name: &str) -> BackendResult<Option<Self>> {
        let (name, mut backoff) = (short(name)?, Backoff::default());
        loop {
            let channel = broker.consuming_channel().await?;
            let take = async {
                let options = QueueDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
                channel.queue_declare(name.clone(), options, table([("x-queue-type", string("classic"))])).await?;
                let alone = BasicConsumeOptions { exclusive: true, ..Default::default() };
                channel.basic_consume(name.clone(), "".into(), alone, Default::default()).await
            };
            match take.await {
                Ok(consumer) => return Ok(Some(Self { channel, _consumer: consumer })),
                Err(error) if is_taken(&error) => tokio::time::sleep(backoff.next() / 8).await,
                Err(_) => return Ok(None),
            }
        }
    }
}

/// Someone else has the queue, or has just ended and taken it along.
fn is_taken(error: &lapin::Error) -> bool {
    matches!(soft_error(error), Some(AMQPSoftError::NOTFOUND)) || error.to_string().contains("exclusive use")
}
