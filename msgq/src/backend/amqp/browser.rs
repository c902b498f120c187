//! Listing a queue, by taking its messages and giving back what is not settled.
//!
//! Until the walk ends, no one else sees the messages that it has listed. So walks take turns.

use async_trait::async_trait;

use super::session::{Held, Session, copy_of, returns};
use super::turn::Turn;
use super::{AmqpTransport, topology};
use crate::transport::{Action, BackendResult, Browser, Delivery, Limit, Settled, Settlement};

const PAGE: Limit = Limit { count: 256, bytes: 4 << 20 };
/// Past 32 answers that a quorum queue has yet to apply, a channel holds the rest back, and drops them if it closes.
/// Each message taken by `get` counts as one, even in a shared frame. So a walk ends with no more than a few under way.
const FEW: usize = 8;

pub(super) struct AmqpBrowser {
    transport: AmqpTransport,
    /// With each queue, and how many of the messages that it began with are still to be listed.
    walk: Option<(Session, Vec<(String, u32)>)>,
    /// On the walk's channel, so that it ends only once the messages are back.
    turn: Option<Turn>,
    settled: usize,
}

impl AmqpBrowser {
    pub fn new(transport: AmqpTransport) -> Self {
        Self { transport, walk: None, turn: None, settled: 0 }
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
                let Some(listed) = list_one(session, queue).await? else { break };
                (*left, bytes) = (*left - 1, bytes + listed.encoded.body.len());
                page.push(listed);
            }
        }
        Ok(page)
    }

    async fn settle(&mut self, settlements: &[Settlement]) -> Vec<BackendResult<Settled>> {
        self.settled += settlements.len();
        match &self.walk {
            Some((session, _)) => session.settle(settlements, u64::MAX, 0).await,
            None => vec![Ok(Settled::Lost); settlements.len()],
        }
    }

    async fn close(&mut self) {
        let Some((session, queues)) = self.walk.take() else { return };
        if self.settled > FEW {
            // A `get` returns only once the queue has applied the answers before it.
            for (queue, _) in &queues {
                _ = list_one(&session, queue).await;
            }
        }
        let release = |receipt| Settlement { receipt, action: Action::Release };
        let worn = Vec::from_iter(session.with_copies().into_iter().map(release));
        // So does the confirmation of a copy. Two small parts at the end let the broker catch up.
        let (most, last) = worn.split_at(worn.len().saturating_sub(2 * FEW));
        for part in std::iter::once(most).chain(last.chunks(FEW)) {
            session.settle(part, u64::MAX, 0).await;
            for (queue, _) in &queues {
                _ = topology::count(&session.channel, queue).await;
            }
        }
        session.close().await;
    }
}

async fn list_one(session: &Session, queue: &str) -> BackendResult<Option<Delivery>> {
    let Some(delivery) = session.get(queue).await? else { return Ok(None) };
    // Listing must not bring a message near any delivery limit.
    let is_worn = returns(&delivery) > 0;
    Ok(Some(session.hold(queue, delivery, |listed| Held { copy: is_worn.then(|| copy_of(listed)), ..Held::default() })))
}
