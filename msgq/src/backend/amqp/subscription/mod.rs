//! Claims, from a broker that pushes.
//!
//! A consumer's prefetch is fixed when it starts. So it is replaced by a larger one when its credit
//! holds the worker up, and ended when messages sit unclaimed.

mod alone;

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use alone::{has_left_cell, is_suspect};
use futures_util::StreamExt;
use lapin::Consumer;
use lapin::message::Delivery as AmqpDelivery;
use lapin::options::{BasicCancelOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::FieldTable;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::broker::{failure, short};
use super::publish::Publisher;
use super::session::{Held, Session, copy_of, is_worn};
use super::{topology, wire};
use crate::serializer::headers;
use crate::transport::{Action, BackendResult, Claim, Company, Delivery, GIVE_BACK_AFTER, Limit, Settled, Settlement};

/// About the time from an acknowledgement to the push that it makes room for.
const TURNAROUND: Duration = Duration::from_millis(3);
/// The longest that a claim waits for a message that the broker says is ready.
pub(super) const PUSH_PATIENCE: Duration = Duration::from_millis(100);

/// The longest that an acknowledgement waits for others. Each frame costs a busy broker as much as a message.
const GATHERING: Duration = Duration::from_millis(5);

/// One channel, and its consumers.
pub(super) struct Subscription {
    pub session: Session,
    queues: Vec<String>,
    state: Mutex<State>,
    /// Taken by whatever starts or ends consumers.
    control: tokio::sync::Mutex<()>,
    waker: Arc<PushWaker>,
    /// Raised when acknowledgements may have been left to gather.
    gathering: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    /// One for each queue, or none. Each message pushed to one holds a clone of its `Arc`.
    consumers: Vec<(Consumer, Arc<()>)>,
    prefetch: usize,
    pushed: VecDeque<(Delivery, Instant)>,
    /// Tags count up from 1, and every delivery below this one has been read from its consumer.
    next_tag: u64,
    /// Tags that were read ahead of an earlier one.
    ahead: FxHashSet<u64>,
    /// A consumer has used all its credit since the queues were last seen empty.
    was_full: bool,
    largest_body: usize,
    /// The broker ended a consumer, because its queue was deleted or it took too long.
    is_cancelled: bool,
    /// A suspect that the worker has claimed in company, and will release in order to claim it alone.
    suspect: Option<Delivery>,
    /// That suspect, once released. In its queue it would go to an idle worker, which would do the same.
    kept: Option<Delivery>,
}

impl State {
    fn is_spent(&self, credit: &Arc<()>) -> bool {
        Arc::strong_count(credit) > self.prefetch
    }

    fn prefetch_for(&self, limit: Limit) -> usize {
        limit.count.min(limit.bytes / self.largest_body.max(1)).clamp(1, u16::MAX.into())
    }
}

/// The broker marks a released message just as it marks one whose worker died. This process at least knows its own.
#[derive(Default)]
pub(super) struct Released(Mutex<FxHashSet<u64>>);

impl Released {
    const MAX: usize = 1 << 16;

    fn add(&self, fingerprints: impl Iterator<Item = u64>) {
        let mut all = self.0.lock();
        if all.len() > Self::MAX {
            all.clear();
        }
        all.extend(fingerprints);
    }
}

async fn give_back_what_sits(subscription: Weak<Subscription>) {
    loop {
        sleep(GIVE_BACK_AFTER / 2).await;
        let Some(open) = subscription.upgrade() else { return };
        let _control = open.control.lock().await;
        if open.collect(|state| state.pushed.front().is_some_and(|(_, since)| since.elapsed() > GIVE_BACK_AFTER)) {
            open.give_back(&[]).await;
        }
    }
}

async fn send_what_has_gathered(subscription: Weak<Subscription>, mut gathering: watch::Receiver<()>) {
    while gathering.changed().await.is_ok() {
        sleep(GATHERING).await;
        let Some(open) = subscription.upgrade() else { return };
        open.settle_now(&[]).await;
    }
}

impl Subscription {
    pub async fn open(publisher: &Arc<Publisher>, queues: &[String]) -> BackendResult<Arc<Self>> {
        let (session, state) = (Session::open(publisher).await?, Mutex::new(State { next_tag: 1, ..State::default() }));
        let open = Arc::new(Self {
            session,
            queues: queues.to_vec(),
            state,
            control: Default::default(),
            waker: Arc::default(),
            gathering: watch::Sender::default(),
        });
        tokio::spawn(send_what_has_gathered(Arc::downgrade(&open), open.gathering.subscribe()));
        tokio::spawn(give_back_what_sits(Arc::downgrade(&open)));
        Ok(open)
    }

    pub fn is_connected(&self) -> bool {
        self.session.channel.status().connected()
    }

    pub async fn claim(&self, limit: Limit, company: Company) -> BackendResult<Claim> {
        let _control = self.control.lock().await;
        if company == Company::Alone {
            return Ok(Claim { deliveries: Vec::from_iter(self.claim_alone().await?), more: true });
        }
        self.top_up(limit).await?;
        Ok(self.collect(|state| {
            state.kept.take().into_iter().for_each(|kept| state.pushed.push_front((kept, Instant::now())));
            let count = limit.admits(state.pushed.iter().map(|(delivery, _)| delivery.encoded.body.len()));
            let deliveries: Vec<_> = state.pushed.drain(..count).map(|(delivery, _)| delivery).collect();
            state.suspect = deliveries.iter().find(|delivery| is_suspect(delivery)).cloned();
            Claim { deliveries, more: !state.pushed.is_empty() || (state.was_full && count > 0) }
        }))
    }

    /// With a consumer running, a released message would come straight back, behind later ones.
    pub async fn settle_and_release(&self, settlements: &[Settlement]) -> Vec<BackendResult<Settled>> {
        let _control = self.control.lock().await;
        let (kept, mut others) = (self.keep_suspect(settlements), settlements.to_vec());
        kept.inspect(|&position| _ = others.remove(position));
        let mut results = self.give_back(&others).await;
        kept.inspect(|&position| results.insert(position, Ok(Settled::Done)));
        results
    }

    pub async fn close(&self) {
        let _control = self.control.lock().await;
        self.give_back(&[]).await;
        let take = |queue: &str, delivery| self.reserve(&mut self.state.lock(), queue, delivery, Arc::default());
        self.session.catch_up(&self.queues, take).await;
        self.give_back(&[]).await;
        self.session.close().await;
    }

    /// Reads what the consumers have been pushed.
    fn collect<T>(&self, then: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        self.read_consumers(&mut state, &mut Context::from_waker(&self.waker.clone().into()));
        then(&mut state)
    }

    fn read_consumers(&self, state: &mut State, context: &mut Context<'_>) {
        for index in 0..state.consumers.len() {
            while let Poll::Ready(next) = state.consumers[index].0.poll_next_unpin(context) {
                let Some(Ok(delivery)) = next else {
                    state.is_cancelled = true;
                    break;
                };
                let credit = Arc::clone(&state.consumers[index].1);
                state.was_full |= state.is_spent(&credit);
                self.reserve(state, &self.queues[index], delivery, credit);
            }
        }
    }

    /// Keeps a message until it is claimed or given back.
    fn reserve(&self, state: &mut State, queue: &str, delivery: AmqpDelivery, credit: Arc<()>) {
        let delivery = self.admit(state, queue, delivery, Some(credit));
        state.pushed.push_back((delivery, Instant::now()));
    }

    /// With no `credit`, the message is from a cell, and a release must not return it there.
    fn admit(&self, state: &mut State, queue: &str, delivery: AmqpDelivery, credit: Option<Arc<()>>) -> Delivery {
        state.ahead.insert(delivery.delivery_tag);
        while state.ahead.remove(&state.next_tag) {
            state.next_tag += 1;
        }
        state.largest_body = delivery.data.len().max(state.largest_body - state.largest_body / 64);
        let fingerprint = rustc_hash::FxBuildHasher
            .hash_one((delivery.properties.message_id(), &delivery.data[..delivery.data.len().min(64)]));
        let is_own_release = || self.session.publisher.released.0.lock().remove(&fingerprint) && !is_worn(&delivery);
        let lapsed = match () {
            () if has_left_cell(&delivery, queue) || (delivery.redelivered && credit.is_none()) => Some(Company::Alone),
            () if delivery.redelivered && !is_own_release() => Some(Company::Shared),
            () => None,
        };
        // A release marks a message as redelivered. PHP spends a retry on that, and another worker counts a
        // lapse, of which only the first is free.
        let has_no_lapse_to_spare =
            self.session.publisher.topology.is_shared || wire::header(&delivery, headers::LAPSES).is_some();
        let needs_copy = credit.is_none() || (has_no_lapse_to_spare && lapsed.is_none());
        let held = |held: &Delivery| Held { fingerprint, copy: needs_copy.then(|| copy_of(held)), _credit: credit };
        Delivery { lapsed, ..self.session.hold(queue, delivery, held) }
    }

    /// Returns once there is something to claim, or to mend.
    pub async fn pushed(&self, at_most: Duration) -> bool {
        let has_news = || self.collect(|state| !state.pushed.is_empty() || state.is_cancelled);
        let news = async {
            loop {
                let woken = self.waker.0.notified();
                if has_news() {
                    return;
                }
                woken.await;
            }
        };
        timeout(at_most, news).await.is_ok()
    }

    /// Ends the consumers. All that they were pushed has been read when this returns.
    async fn unsubscribe(&self) -> BackendResult<()> {
        // A quorum queue takes back what is on its way to a cancelled consumer, marked as redelivered.
        // So no credit is freed from here on, and what has been freed is waited for.
        let (_no_answers, start) = (self.session.answering.lock().await, Instant::now());
        let has_credit = || {
            self.collect(|state| {
                !state.is_cancelled && state.consumers.iter().any(|(_, credit)| !state.is_spent(credit))
            })
        };
        while has_credit() && start.elapsed() < PUSH_PATIENCE {
            let is_empty = self.ready().await? == 0;
            if timeout(TURNAROUND, self.waker.0.notified()).await.is_err() && is_empty {
                break;
            }
        }
        let tags: Vec<_> = self.state.lock().consumers.iter().map(|(consumer, _)| consumer.tag()).collect();
        for tag in &tags {
            self.session.channel.basic_cancel(tag.clone(), BasicCancelOptions::default()).await.map_err(failure)?;
        }
        if !tags.is_empty() {
            self.session.note_applied();
        }
        self.collect(|state| (state.consumers, state.is_cancelled) = (Vec::new(), false));
        Ok(())
    }

    async fn subscribe(&self, limit: Limit) -> BackendResult<()> {
        self.unsubscribe().await?;
        let (channel, prefetch) =
            (&self.session.channel, u16::try_from(self.state.lock().prefetch_for(limit)).unwrap_or(u16::MAX));
        channel.basic_qos(prefetch, BasicQosOptions::default()).await.map_err(failure)?;
        self.state.lock().prefetch = prefetch.into();
        for queue in &self.queues {
            let consumer = channel
                .basic_consume(short(queue)?, "".into(), BasicConsumeOptions::default(), FieldTable::default())
                .await;
            self.state.lock().consumers.push((consumer.map_err(failure)?, Arc::default()));
        }
        Ok(())
    }

    /// Ends the consumers and releases what they were pushed, along with `settlements`. It is one
    /// batch, because a quorum queue keeps returned messages in the order of their return.
    async fn give_back(&self, settlements: &[Settlement]) -> Vec<BackendResult<Settled>> {
        _ = self.unsubscribe().await;
        let pushed = std::mem::take(&mut self.state.lock().pushed);
        // Remembering a lapsed message as released would hide its lapse.
        let fresh =
            pushed.iter().filter(|(delivery, _)| delivery.lapsed.is_none()).map(|(delivery, _)| delivery.receipt);
        let own = settlements.iter().filter(|one| matches!(one.action, Action::Release)).map(|one| one.receipt);
        self.session.publisher.released.add(fresh.chain(own).filter_map(|receipt| self.session.fingerprint(receipt)));

        let releases =
            pushed.iter().map(|(delivery, _)| Settlement { receipt: delivery.receipt, action: Action::Release });
        let mut results = self.settle_now(&Vec::from_iter(settlements.iter().cloned().chain(releases))).await;
        results.truncate(settlements.len());
        results
    }

    /// Only a consumer with credit to spare lets acknowledgements gather.
    pub async fn settle(&self, settlements: &[Settlement]) -> Vec<BackendResult<Settled>> {
        let (known_up_to, spare) = {
            let state = self.state.lock();
            (state.next_tag, if state.consumers.is_empty() { 0 } else { state.prefetch.saturating_sub(64) / 4 })
        };
        let results = self.session.settle(settlements, known_up_to, spare).await;
        self.gathering.send_if_modified(|()| spare > 0);
        results
    }

    async fn settle_now(&self, settlements: &[Settlement]) -> Vec<BackendResult<Settled>> {
        let known_up_to = self.state.lock().next_tag;
        self.session.settle(settlements, known_up_to, 0).await
    }

    async fn ready(&self) -> BackendResult<u32> {
        let mut ready = 0_u32;
        for queue in &self.queues {
            ready = ready.saturating_add(topology::count(&self.session.channel, queue).await?);
        }
        Ok(ready)
    }

    /// Makes sure that a message which is ready is on its way here.
    async fn top_up(&self, limit: Limit) -> BackendResult<()> {
        if self.collect(|state| state.is_cancelled) {
            self.session.publisher.forget_declarations().await;
            self.session.publisher.ensure().await?;
            self.unsubscribe().await?;
        }
        let (has_some, was_full, is_subscribed, prefetch) = self
            .collect(|state| (!state.pushed.is_empty(), state.was_full, !state.consumers.is_empty(), state.prefetch));
        // Twice what is asked for covers the acknowledgements that are on their way.
        if is_subscribed && was_full && limit.count >= 8 && self.collect(|state| state.prefetch_for(limit)) > prefetch {
            self.subscribe(Limit { count: limit.count * 2, bytes: limit.bytes * 2 }).await?;
        }
        // With credit to spare, a push is likely on its way, and asking a busy broker would only slow it.
        let has_credit = self.collect(|state| state.consumers.iter().all(|(_, credit)| !state.is_spent(credit)));
        let patience = if has_credit { PUSH_PATIENCE / 2 } else { TURNAROUND };
        if has_some || (is_subscribed && was_full && self.pushed(patience).await) {
            return Ok(());
        }
        let is_oversized = prefetch > limit.count * 8 + 64;
        if is_subscribed && !was_full && !is_oversized {
            return Ok(());
        }
        let is_ready = self.ready().await? > 0;
        let is_starved = self.collect(|state| {
            state.was_full = is_ready;
            state.consumers.iter().any(|(_, credit)| state.is_spent(credit))
        });
        if !is_subscribed || is_starved || (is_oversized && !is_ready) {
            self.subscribe(limit).await?;
        }
        if is_ready {
            self.pushed(PUSH_PATIENCE).await;
        }
        Ok(())
    }
}

/// Wakes whoever waits for a push, whichever task last read the consumers.
#[derive(Default)]
struct PushWaker(tokio::sync::Notify);

impl std::task::Wake for PushWaker {
    fn wake(self: Arc<Self>) {
        self.0.notify_waiters();
    }
}
