//! Listing a queue, by taking its messages and giving back what is not settled.
//!
//! Until the walk ends, no one else sees the messages that it has listed. So walks take turns.

use async_trait::async_trait;

use super::session::{Held, Session, copy_of, returns};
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
