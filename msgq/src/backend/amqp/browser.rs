//! Listing a queue, by taking its messages and giving back what is not settled.
//!
//! Until the walk ends, no one else sees the messages that it has listed. So walks take turns.

use async_trait::async_trait;
use lapin::Consumer;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::protocol::AMQPSoftError;

use super::broker::{short, soft_error};
use super::session::{Held, Session, copy_of, returns};
use super::topology::{string, table};
use super::{AmqpTransport, topology};
use crate::transport::{Action, BackendResult, Backoff, Browser, Delivery, Limit, Settled, Settlement};

const PAGE: Limit = Limit { count: 256, bytes: 4 << 20 };

pub(super) struct AmqpBrowser {
    transport: AmqpTransport,
    /// With each queue, and how many of the messages that it began with are still to be listed.
    walk: Option<(Session, Vec<(String, u32)>)>,
    /// Held for the walk, and ended with its channel.
    turn: Option<Consumer>,
}

impl AmqpBrowser {
    pub fn new(transport: AmqpTransport) -> Self {
        Self { transport, walk: None, turn: None }
    }

    /// The turn is being the only consumer of an empty queue.
    async fn wait_for_turn(transport: &AmqpTransport) -> BackendResult<(Session, Option<Consumer>)> {
        let (publisher, mut backoff) = (&transport.publisher, Backoff::default());
        loop {
            let session = Session::open(publisher).await?;
            let Some(queue) = transport.queues.first().filter(|_| publisher.topology.auto_setup) else {
                return Ok((session, None));
            };
            let name = short(&format!("{queue}.listing"))?;
            let (kind, options) = (
                table([("x-queue-type", string("classic"))]),
                QueueDeclareOptions { durable: true, auto_delete: true, ..Default::default() },
            );
            let take = async {
                session.channel.queue_declare(name.clone(), options, kind).await?;
                let alone = BasicConsumeOptions { exclusive: true, ..Default::default() };
                session.channel.basic_consume(name, "".into(), alone, Default::default()).await
            };
            match take.await {
                Ok(turn) => return Ok((session, Some(turn))),
                Err(error) if is_taken(&error) => tokio::time::sleep(backoff.next() / 8).await,
                // A login that may not declare it lists without a turn.
                Err(_) => return Ok((Session::open(publisher).await?, None)),
            }
        }
    }

    async fn begin(
        transport: &AmqpTransport,
        turn: &mut Option<Consumer>,
    ) -> BackendResult<(Session, Vec<(String, u32)>)> {
        let (session, mut queues);
        ((session, *turn), queues) = (Self::wait_for_turn(transport).await?, Vec::new());
        for queue in &*transport.queues {
            queues.push((queue.clone(), topology::count(&session.channel, queue).await?));
        }
        Ok((session, queues))
    }
}

/// Another walk has the queue, or has just ended and taken it along.
fn is_taken(error: &lapin::Error) -> bool {
    matches!(soft_error(error), Some(AMQPSoftError::NOTFOUND)) || error.to_string().contains("exclusive use")
}

#[async_trait]
impl Browser for AmqpBrowser {
    async fn next_page(&mut self) -> BackendResult<Vec<Delivery>> {
        let (session, queues) = match &mut self.walk {
            Some(walk) => walk,
            unbegun => unbegun.insert(Self::begin(&self.transport, &mut self.turn).await?),
        };
        let (mut page, mut bytes) = (Vec::new(), 0);
        for (queue, left) in queues {
            while *left > 0 && page.len() < PAGE.count && bytes < PAGE.bytes {
                let Some(delivery) = session.get(queue).await? else { break };
                // Listing must not bring a message near any delivery limit.
                let is_worn = returns(&delivery) > 0;
                (*left, bytes) = (*left - 1, bytes + delivery.data.len());
                page.push(session.hold(queue, delivery, |listed| Held {
                    copy: is_worn.then(|| copy_of(listed)),
                    ..Held::default()
                }));
            }
        }
        Ok(page)
    }

    async fn settle(&mut self, settlements: &[Settlement]) -> Vec<BackendResult<Settled>> {
        match &self.walk {
            Some((session, _)) => session.settle(settlements, u64::MAX, 0).await,
            None => vec![Ok(Settled::Lost); settlements.len()],
        }
    }

    async fn close(&mut self) {
        if let Some((session, _)) = self.walk.take() {
            let worn: Vec<_> = session
                .with_copies()
                .into_iter()
                .map(|receipt| Settlement { receipt, action: Action::Release })
                .collect();
            session.settle(&worn, 0, 0).await;
            session.close().await;
        }
    }
}
