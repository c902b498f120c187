//! The messages that a worker holds from one transport.
//!
//! A message is `held` from its claim until its settlement is stored, and its lease is renewed all
//! that time. Meanwhile it waits in the reserve, runs, or has its fate on the way to the backend.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::transport::{Capabilities, Delivery, Limit, Receipt};
use crate::worker::prefetch::{MAX_CLAIM, Prefetch};
use crate::worker::{Fate, Source};

const RESERVE_BYTES: usize = 4 << 20;
/// While settling lags this far, nothing more is claimed.
const MAX_UNSETTLED: Limit = Limit { count: 4096, bytes: 64 << 20 };

pub(super) struct Lane {
    /// How many of its messages may run at once.
    pub slots: usize,
    /// A message that has waited this long may be about to lose its lease, so it is not started.
    pub too_old: Duration,
    pub lateness: Duration,
    pub supply: Supply,
    pub prefetch: Prefetch,
    pub running: FxHashSet<Receipt>,
    /// Messages that wait or run in a batch, and have no slot.
    pub aside: FxHashSet<Receipt>,
    pub is_paused: bool,
    pub totals: super::Totals,
    pub fates: Vec<(Receipt, Fate)>,
    /// Counts give-backs. A claim that overlaps one would arrive out of order.
    pub epoch: u64,
    pub is_claiming: bool,
    pub is_dry: bool,
    pub fetcher_waits: bool,
    pub settler_waits: bool,
    /// Since when a free slot has been kept for this lane's next claim.
    pub awaited_since: Option<Instant>,
    /// When the latest claim that found nothing began.
    pub emptied_at: Option<Instant>,
    reserve: VecDeque<(Delivery, Instant)>,
    reserve_bytes: usize,
    held: FxHashMap<Receipt, Held>,
    held_bytes: usize,
    /// Messages on their way back to the head of the queue. Claiming now would overtake them.
    returning: FxHashSet<Receipt>,
}

/// What the next claim is expected to bring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Supply {
    Likely,
    Nothing,
    /// The backend is slow or away, so no slot waits for it.
    Stalled,
}

struct Held {
    since: Instant,
    size: usize,
    again_in: Option<Duration>,
}

impl Lane {
    pub fn new(slots: usize, source: &Source) -> Self {
        let Capabilities { lease, lateness, release_reorders, .. } = source.endpoint.capabilities;
        Self {
            slots,
            too_old: lease.map_or(Duration::MAX, |lease| lease / 2),
            lateness,
            supply: Supply::Likely,
            prefetch: Prefetch::new((slots > 1 || !release_reorders) && source.limiter.is_none()),
            running: FxHashSet::default(),
            aside: FxHashSet::default(),
            is_paused: false,
            totals: super::Totals::default(),
            fates: Vec::new(),
            epoch: 0,
            is_claiming: false,
            is_dry: false,
            fetcher_waits: false,
            settler_waits: false,
            awaited_since: None,
            emptied_at: None,
            reserve: VecDeque::new(),
            reserve_bytes: 0,
            held: FxHashMap::default(),
            held_bytes: 0,
            returning: FxHashSet::default(),
        }
    }

    pub fn reserved(&self) -> usize {
        self.reserve.len()
    }

    pub fn is_clear(&self) -> bool {
        self.held.is_empty() && self.running.is_empty() && self.fates.is_empty() && self.settler_waits
    }

    pub fn holds(&self, receipt: Receipt) -> bool {
        self.held.contains_key(&receipt)
    }

    /// Whether it could use a free slot, now or after its next claim.
    pub fn is_contender(&self) -> bool {
        !self.is_paused
            && self.running.len() < self.slots
            && (!self.reserve.is_empty() || self.supply == Supply::Likely)
    }

    /// How much to claim, given `free` slots that wait for this lane.
    pub fn demand(&self, free: usize) -> Option<Limit> {
        let unsettled = self.held.len().saturating_sub(self.reserve.len() + self.running.len());
        let is_lagging = unsettled.saturating_sub(self.aside.len()) > MAX_UNSETTLED.count
            || (unsettled > 0 && self.held_bytes > MAX_UNSETTLED.bytes);
        // Refilling at half keeps claims large, and leaves work for the time that one takes.
        let is_low = self.reserve.len() <= free + self.prefetch.target / 2 && self.reserve_bytes <= RESERVE_BYTES / 2;
        let count = (free + self.prefetch.target).saturating_sub(self.reserve.len()).min(MAX_CLAIM);
        (is_low && count > 0 && !self.is_paused && !is_lagging && self.returning.is_empty())
            .then(|| Limit { count, bytes: RESERVE_BYTES - self.reserve_bytes })
    }

    pub fn hold(&mut self, receipt: Receipt, size: usize, since: Instant) {
        self.held_bytes += size;
        self.held.insert(receipt, Held { since, size, again_in: None });
    }

    pub fn push(&mut self, delivery: Delivery, now: Instant) {
        self.reserve_bytes += delivery.encoded.body.len();
        self.reserve.push_back((delivery, now));
    }

    pub fn longest_wait(&self, now: Instant) -> Duration {
        self.reserve.front().map_or(Duration::ZERO, |(_, since)| now - *since)
    }

    pub fn pop(&mut self) -> Option<Delivery> {
        let (delivery, _) = self.reserve.pop_front()?;
        self.reserve_bytes -= delivery.encoded.body.len();
        Some(delivery)
    }

    pub fn decide(&mut self, receipt: Receipt, fate: Fate, again_in: Option<Duration>) {
        if again_in.is_some() {
            self.held.entry(receipt).and_modify(|held| held.again_in = again_in);
        }
        self.fates.push((receipt, fate));
    }

    /// Sends a message back to the head of the queue.
    pub fn send_back(&mut self, receipt: Receipt, fate: Fate) {
        self.returning.insert(receipt);
        self.fates.push((receipt, fate));
    }

    /// Releases the whole reserve, so that the queue keeps its order.
    pub fn give_back(&mut self) {
        self.epoch += u64::from(!self.reserve.is_empty());
        while let Some(delivery) = self.pop() {
            self.send_back(delivery.receipt, Fate::Release);
        }
    }

    /// Forgets a claim that has ended, and returns the wait before its retry.
    pub fn forget(&mut self, receipt: Receipt) -> Option<Duration> {
        self.returning.remove(&receipt);
        let held = self.held.remove(&receipt)?;
        self.held_bytes -= held.size;
        held.again_in
    }

    pub fn held_longer_than(&self, age: Duration) -> Vec<Receipt> {
        let now = Instant::now();
        self.held.iter().filter(|(_, held)| now - held.since >= age).map(|(receipt, _)| *receipt).collect()
    }

    /// Drops from the reserve the messages that are no longer held.
    pub fn prune_reserve(&mut self) {
        self.reserve.retain(|(delivery, _)| self.held.contains_key(&delivery.receipt));
        self.reserve_bytes = self.reserve.iter().map(|(delivery, _)| delivery.encoded.body.len()).sum();
    }
}
