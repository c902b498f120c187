//! One channel's unacknowledged messages, and settling them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::message::Delivery as AmqpDelivery;
use lapin::options::{BasicAckOptions, BasicGetOptions, BasicNackOptions};
use parking_lot::Mutex;

use super::broker::{failure, short};
use super::publish::Publisher;
use super::replies::{self, ReplyQueue};
use super::wire;
use crate::message::stamp::PriorityStamp;
use crate::transport::{Action, BackendResult, Delivery, Due, Outgoing, Receipt, Replacement, Settled, Settlement};

/// From this many deliveries on, a message is published anew, which resets the count. So no delivery
/// limit is reached, even on a queue that someone else declared.
const WORN_AT: u32 = 5;
/// Past 32 answers that a quorum queue has yet to apply, a channel holds the rest back, and drops them if it closes.
/// Each message taken by `get` counts as one, even in a shared frame. So a session ends with no more than a few under way.
pub(super) const FEW: usize = 8;

pub(super) struct Session {
    pub channel: Channel,
    pub publisher: Arc<Publisher>,
    /// Tells its receipts from those of earlier channels, whose tags were the same numbers.
    pub number: u64,
    /// Held while acknowledgements are sent, and to hold them back.
    pub answering: tokio::sync::Mutex<()>,
    /// By delivery tag. A tag leaves only once its answer is on the way, or else an acknowledgement
    /// of all up to a later tag could overtake it.
    unsettled: Mutex<BTreeMap<u64, Held>>,
    /// Tags whose acknowledgements wait to share a frame.
    gathered: Mutex<Vec<u64>>,
    /// How many answers the queues may have yet to apply.
    under_way: AtomicUsize,
}

#[derive(Default)]
pub(super) struct Held {
    /// Knows the message again, if this process releases it.
    pub fingerprint: u64,
    /// Counts the unacknowledged messages of the consumer that it was pushed to.
    pub _credit: Option<Arc<()>>,
    /// If set, a release publishes this instead of returning the message to where it was taken from.
    pub copy: Option<Box<Outgoing>>,
}

/// How often a quorum queue has had the message back.
pub(super) fn returns(delivery: &AmqpDelivery) -> u32 {
    wire::header(delivery, "x-delivery-count").and_then(|count| wire::text(count).parse().ok()).unwrap_or(0)
}

pub(super) fn is_worn(delivery: &AmqpDelivery) -> bool {
    returns(delivery) >= WORN_AT
}

impl Session {
    pub async fn open(publisher: &Arc<Publisher>) -> BackendResult<Self> {
        let channel = publisher.broker.consuming_channel().await?;
        publisher.ensure().await?;
        Ok(Self::on(channel, publisher))
    }

    pub fn on(channel: Channel, publisher: &Arc<Publisher>) -> Self {
        Self {
            channel,
            publisher: Arc::clone(publisher),
            number: fastrand::u64(..),
            answering: Default::default(),
            unsettled: Mutex::default(),
            gathered: Mutex::default(),
            under_way: AtomicUsize::new(0),
        }
    }

    /// Notes a message that the broker has handed over.
    pub fn hold(&self, queue: &str, delivery: AmqpDelivery, held: impl FnOnce(&Delivery) -> Held) -> Delivery {
        let receipt = Receipt { claim: self.number, message: delivery.delivery_tag };
        let priority = delivery.properties.priority().unwrap_or(0).min(PriorityStamp::MAX);
        let mut encoded = wire::read(delivery);
        encoded.headers.insert(self.publisher.queue_header.clone(), queue.into());
        let delivery = Delivery { receipt, encoded, priority, due_at: None, lapsed: None };
        self.unsettled.lock().insert(receipt.message, held(&delivery));
        delivery
    }

    pub async fn get(&self, queue: &str) -> BackendResult<Option<AmqpDelivery>> {
        Ok(self
            .channel
            .basic_get(short(queue)?, BasicGetOptions::default())
            .await
            .map_err(failure)?
            .map(|got| got.delivery))
    }

    pub fn fingerprint(&self, receipt: Receipt) -> Option<u64> {
        self.unsettled
            .lock()
            .get(&receipt.message)
            .filter(|_| receipt.claim == self.number)
            .map(|held| held.fingerprint)
    }

    /// The messages that a release would publish anew.
    pub fn with_copies(&self) -> Vec<Receipt> {
        let unsettled = self.unsettled.lock();
        unsettled
            .iter()
            .filter(|(_, held)| held.copy.is_some())
            .map(|(&message, _)| Receipt { claim: self.number, message })
            .collect()
    }

    /// Stores every replacement first. `known_up_to` is the tag below which each delivery has been [held](Self::hold).
    ///
    /// Up to `may_gather` acknowledgements may be left for a later call to send.
    pub async fn settle(
        &self,
        settlements: &[Settlement],
        known_up_to: u64,
        may_gather: usize,
    ) -> Vec<BackendResult<Settled>> {
        let is_open = self.channel.status().connected();
        let is_held = |settlement: &Settlement| is_open && self.fingerprint(settlement.receipt).is_some();
        let mut results: Vec<_> =
            settlements.iter().map(|one| Ok(if is_held(one) { Settled::Done } else { Settled::Lost })).collect();
        let copies = self.store_replacements(settlements, &mut results).await;

        let (mut acks, mut releases) = (Vec::new(), Vec::new());
        for (position, settlement) in
            settlements.iter().enumerate().filter(|(position, _)| matches!(results[*position], Ok(Settled::Done)))
        {
            let is_release = matches!(settlement.action, Action::Release) && !copies.contains(&position);
            if is_release { &mut releases } else { &mut acks }.push(settlement.receipt.message);
        }
        let waiting = {
            let mut gathered = self.gathered.lock();
            gathered.append(&mut acks);
            gathered.len()
        };
        let may_wait = waiting <= may_gather && settlements.iter().all(|one| leaves_nothing_queued(&one.action));
        if !may_wait && self.answer(releases, known_up_to).await.is_err() {
            results.iter_mut().flatten().for_each(|settled| *settled = Settled::Lost);
        }
        results
    }

    /// Returns the positions of the releases that were published as copies.
    async fn store_replacements(
        &self,
        settlements: &[Settlement],
        results: &mut [BackendResult<Settled>],
    ) -> Vec<usize> {
        let (mut copies, mut messages, mut replies) = (Vec::new(), Vec::new(), Vec::new());
        for (position, settlement) in
            settlements.iter().enumerate().filter(|(position, _)| matches!(results[*position], Ok(Settled::Done)))
        {
            match &settlement.action {
                Action::Ack => {}
                Action::Release => {
                    let copy =
                        self.unsettled.lock().get(&settlement.receipt.message).and_then(|held| held.copy.clone());
                    copies.extend(copy.map(|copy| (position, copy)));
                }
                Action::Replace(replacements) => {
                    for replacement @ Replacement { message, .. } in replacements {
                        match ReplyQueue::of(replacement) {
                            Some(queue) => replies.push((position, (&*queue.address, message))),
                            None => messages.push((position, message)),
                        }
                    }
                }
            }
        }
        messages.extend(copies.iter().map(|(position, copy)| (*position, &**copy)));
        let ((places, messages), (reply_places, replies)): ((Vec<_>, Vec<_>), (Vec<_>, Vec<_>)) =
            (messages.into_iter().unzip(), replies.into_iter().unzip());

        let mut stored = if messages.is_empty() { Vec::new() } else { self.publisher.send(&messages).await };
        if !replies.is_empty() {
            stored.extend(vec![replies::send(&self.publisher.broker, &replies).await; replies.len()]);
        }
        for (position, error) in places
            .into_iter()
            .chain(reply_places)
            .zip(stored)
            .filter_map(|(position, stored)| Some((position, stored.err()?)))
        {
            results[position] = Err(error);
        }
        copies.iter().map(|(position, _)| *position).collect()
    }

    /// One frame acknowledges the whole run of tags that nothing unsettled comes before.
    async fn answer(&self, mut releases: Vec<u64>, known_up_to: u64) -> lapin::Result<()> {
        let _answering = self.answering.lock().await;
        let mut acks = std::mem::take(&mut *self.gathered.lock());
        acks.sort_unstable();
        releases.sort_unstable();
        let run = self
            .unsettled
            .lock()
            .keys()
            .zip(&acks)
            .take_while(|(oldest, tag)| oldest == tag && **tag < known_up_to)
            .count();
        let (run, single) = acks.split_at(run);
        self.under_way.fetch_add(acks.len() + releases.len(), Ordering::Relaxed);

        let ack = |tag: &u64, multiple| self.channel.basic_ack(*tag, BasicAckOptions { multiple });
        try_join_all(run.last().map(|tag| ack(tag, true)).into_iter().chain(single.iter().map(|tag| ack(tag, false))))
            .await?;
        let requeue = BasicNackOptions { multiple: false, requeue: true };
        try_join_all(releases.iter().map(|tag| self.channel.basic_nack(*tag, requeue))).await?;
        let mut unsettled = self.unsettled.lock();
        acks.iter().chain(&releases).for_each(|tag| _ = unsettled.remove(tag));
        Ok(())
    }

    /// Notes that every queue has replied to a call that came after the answers so far.
    pub fn note_applied(&self) {
        self.under_way.store(0, Ordering::Relaxed);
    }

    /// Makes it safe to close, with a `get` from each queue, which waits for the answers before it.
    /// `take` is handed the messages that this brings.
    pub async fn catch_up(&self, queues: &[String], mut take: impl FnMut(&str, AmqpDelivery)) {
        if self.under_way.load(Ordering::Relaxed) > FEW {
            for queue in queues {
                if let Ok(Some(delivery)) = self.get(queue).await {
                    take(queue, delivery);
                }
            }
        }
    }

    /// Returns once the broker has seen every answer, and has taken back the rest.
    pub async fn close(&self) {
        _ = self.channel.close(200, "".into()).await;
    }
}

/// A stored copy must not run while a crash could still bring its original back.
fn leaves_nothing_queued(action: &Action) -> bool {
    match action {
        Action::Ack => true,
        Action::Release => false,
        Action::Replace(replacements) => replacements.iter().all(|one| ReplyQueue::of(one).is_some()),
    }
}

pub(super) fn copy_of(delivery: &Delivery) -> Box<Outgoing> {
    Box::new(delivery.clone().into_outgoing(Due::NOW))
}
