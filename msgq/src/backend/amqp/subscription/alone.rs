//! Claiming a suspect by itself, so that a lapse counts against it alone.

use std::sync::Arc;

use lapin::message::Delivery as AmqpDelivery;
use lapin::types::AMQPValue;

use super::Subscription;
use crate::backend::amqp::session::copy_of;
use crate::backend::amqp::{delay, wire};
use crate::serializer::headers;
use crate::transport::{Action, BackendResult, Delivery, Settlement};

impl Subscription {
    /// Returns the position of the release that it spares.
    pub(super) fn keep_suspect(&self, settlements: &[Settlement]) -> Option<usize> {
        let mut state = self.state.lock();
        let receipt = state.suspect.as_ref().filter(|_| state.kept.is_none())?.receipt;
        let position =
            settlements.iter().position(|one| one.receipt == receipt && matches!(one.action, Action::Release))?;
        state.kept = state.suspect.take();
        Some(position)
    }

    /// Takes one message through its queue's cell, so that a lapse will show that it was alone.
    pub(super) async fn claim_alone(&self) -> BackendResult<Option<Delivery>> {
        self.give_back(&[]).await;
        let publisher = &self.session.publisher;
        for queue in &self.queues {
            let is_from_here = |kept: &mut Delivery| kept.encoded.headers.get(&publisher.queue_header) == Some(queue);
            let kept = self.state.lock().kept.take_if(is_from_here);
            let first = match kept {
                Some(kept) => kept,
                None => match self.session.get(queue).await? {
                    Some(got) => self.admit(&mut self.state.lock(), queue, got, Some(Arc::default())),
                    None => continue,
                },
            };
            if !is_suspect(&first) {
                return Ok(Some(first));
            }
            publisher.ensure_cell(queue).await?;
            let cell = delay::cell_name(queue);
            let from_cell = async || {
                Ok(self.session.get(&cell).await?.map(|got| self.admit(&mut self.state.lock(), queue, got, None)))
            };
            // One whose worker has just died is still there. Behind it this one would expire, as if it had lapsed.
            if let Some(earlier) = from_cell().await? {
                self.settle_now(&[Settlement { receipt: first.receipt, action: Action::Release }]).await;
                return Ok(Some(earlier));
            }
            let stored =
                publisher.send_to(Some(&cell), &[&copy_of(&first)]).await.into_iter().collect::<BackendResult<()>>();
            self.settle_now(&[Settlement {
                receipt: first.receipt,
                action: if stored.is_ok() { Action::Ack } else { Action::Release },
            }])
            .await;
            stored?;
            return from_cell().await;
        }
        Ok(None)
    }
}

/// One that has just lapsed is stored anew before it runs.
pub(super) fn is_suspect(delivery: &Delivery) -> bool {
    delivery.lapsed.is_none() && headers::lapses(&delivery.encoded.headers) >= headers::SUSPECT_AT
}

pub(super) fn has_left_cell(delivery: &AmqpDelivery, queue: &str) -> bool {
    wire::header(delivery, "x-first-death-queue")
        .is_some_and(|name: &AMQPValue| wire::text(name) == delay::cell_name(queue))
}
