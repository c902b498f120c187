//! Listing a queue, by taking its messages and giving back what is not settled.
//!
//! Until the walk ends, no one else sees the messages that it has listed. So walks take turns.

use async_trait::async_trait;
use lapin::message::Delivery as AmqpDelivery;

use super::session::{FEW, Held, Session, copy_of, returns};
use super::turn::Turn;
use super::{AmqpTransport, topology};
use crate::transport::{Action, BackendResult, Browser, Delivery, Limit, Settled, Settlement};

const PAGE: Limit = Limit { count: 256, bytes: 4 << 20 };

pub(super) struct AmqpBrowser {
    transport: AmqpTransport,
    /// With each queue, and how many of the messages that it began with are still to be listed.
    walk: Option<(Session, Vec<(String, u32)>)>,
    /// On the walk's channel, so that it ends only once the messages are back.
    turn: Option<Turn>,
}

impl AmqpBrowser {
    pub fn new(transport: AmqpTransport) -> Self {
        Self { transport, walk: None, turn: None }
    }

    async fn begin(
        AmqpTransport { publisher, queues }: &AmqpTransport,
        turn: &mut Option<Turn>,
    ) -> BackendResult<(Session, Vec<(String, u32)>)> {
        publisher.ensure().await?;
        if let Some(queue) = queues.first().filter(|_| publisher.topology.auto_setup) {
            *turn = Turn::take(&publisher.broker, &format!("{queue}.listing")).await?;
        }
        let session = match turn {
            Some(turn) => Session::on(turn.channel.clone(), publisher),
            None => Session::open(publisher).await?,
        };
        let mut counts = Vec::new();
        for queue in &**queues {
            counts.push((queue.clone(), topology::count(&session.channel, queue).await?));
        }
        Ok((session, counts))
    }
}

#[async_trait]
impl Browser for AmqpBrowser {
    async fn next_page(&mut self) -> BackendResult<Vec<Delivery>> {
        let (session, queues) = match &mut self.walk {
            Some(walk) => walk,
            unbegun => {
                self.turn = None;
                unbegun.insert(Self::begin(&self.transport, &mut self.turn).await?)
            }
        };
        let (mut page, mut bytes) = (Vec::new(), 0);
        for (queue, left) in queues {
            while *left > 0 && page.len() < PAGE.count && bytes < PAGE.bytes {
                let Some(delivery) = session.get(queue).await? else { break };
                let listed = list(session, queue, delivery);
                (*left, bytes) = (*left - 1, bytes + listed.encoded.body.len());
                page.push(listed);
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
        let (Some((session, _)), queues) = (self.walk.take(), &*self.transport.queues) else { return };
        session.catch_up(queues, |queue, delivery| _ = list(&session, queue, delivery)).await;
        let release = |receipt| Settlement { receipt, action: Action::Release };
        let worn = Vec::from_iter(session.with_copies().into_iter().map(release));
        // The confirmation of a copy waits for earlier answers too. Two small parts at the end let the broker catch up.
        let (most, last) = worn.split_at(worn.len().saturating_sub(2 * FEW));
        for part in std::iter::once(most).chain(last.chunks(FEW)).filter(|part| !part.is_empty()) {
            session.settle(part, u64::MAX, 0).await;
            for queue in queues {
                _ = topology::count(&session.channel, queue).await;
            }
        }
        session.close().await;
    }
}

fn list(session: &Session, queue: &str, delivery: AmqpDelivery) -> Delivery {
    // Listing must not bring a message near any delivery limit.
    let is_worn = returns(&delivery) > 0;
    session.hold(queue, delivery, |listed| Held { copy: is_worn.then(|| copy_of(listed)), ..Held::default() })
}
