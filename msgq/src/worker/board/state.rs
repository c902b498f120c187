//! Decides which lane gets the next free slot, and how much each may claim. It does no I/O.

use std::time::{Duration, Instant};

use super::lane::{Lane, Supply};
use super::solo::{self, Solo};
use crate::transport::{Company, Delivery, GIVE_BACK_AFTER, Limit, Receipt};
use crate::worker::Fate;
use crate::worker::attempt::Outcome;

/// After this many starts from the first lane, a later one gets the next.
const STARTS_BEFORE_COURTESY: u32 = 9;

pub(super) struct State {
    pub lanes: Vec<Lane>,
    pub slots: usize,
    pub strict_order: bool,
    /// How many more messages may start.
    pub starts_left: u64,
    pub failure_limit: u64,
    pub is_stopping: bool,
    pub running: usize,
    pub totals: Totals,
    pub solo: Solo,
    /// When a message last ended or arrived.
    pub active_at: Instant,
    /// When the last of this worker's retries falls due.
    pub retries_due: Instant,
    pub starts_since_courtesy: u32,
    pub last_courtesy: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::worker) struct Totals {
    pub handled: u64,
    pub failed: u64,
}

/// Leave to make one claim.
#[derive(Clone, Copy)]
pub(in crate::worker) struct Ticket {
    pub limit: Limit,
    pub company: Company,
    /// Set while suspects are to be put off, instead of run alone.
    pub postponement: Option<Duration>,
    epoch: u64,
    issued_at: Instant,
}

/// What a claim brought.
#[derive(Default)]
pub(in crate::worker) struct Arrival {
    pub runnable: Vec<Delivery>,
    /// Lapsed messages, which go straight back to their place with the lapse recorded.
    pub lapsed: Vec<(Receipt, Fate)>,
    /// Suspects that are parked or put off.
    pub removed: Vec<(Receipt, Fate)>,
    /// How many of those are parked.
    pub parked: u64,
    pub has_suspect: bool,
    pub more: bool,
}

impl State {
    /// How long a free slot waits for the lane whose turn it is, before later lanes may have it.
    fn patience(&self) -> Duration {
        Duration::from_millis(if self.strict_order { 2000 } else { 200 })
    }

    /// The lane that gets the next free slot, and whether that is a courtesy to a later lane.
    fn turn(&self) -> Option<(usize, bool)> {
        if let Some(solo) = self.solo.lane {
            return Some((solo, false));
        }
        let mut contenders = (0..self.lanes.len()).filter(|&index| self.lanes[index].is_contender());
        let first = contenders.next()?;
        let is_courtesy_due = !self.strict_order && self.starts_since_courtesy >= STARTS_BEFORE_COURTESY;
        let later = || contenders.clone().find(|&index| index > self.last_courtesy).or_else(|| contenders.next());
        Some(is_courtesy_due.then(later).flatten().map_or((first, false), |index| (index, true)))
    }

    /// How many messages could start now.
    pub fn startable(&self) -> usize {
        self.turn().map_or(0, |(index, _)| self.lanes[index].reserved().min(self.slots - self.running))
    }

    pub fn start(&mut self, now: Instant) -> Option<(usize, Delivery)> {
        let (index, is_courtesy) = self.turn()?;
        let lane = &mut self.lanes[index];
        if lane.longest_wait(now) > lane.too_old {
            lane.give_back();
        }
        let delivery = lane.pop()?;
        lane.running.insert(delivery.receipt);
        self.running += 1;
        self.starts_since_courtesy = if is_courtesy { 0 } else { self.starts_since_courtesy.saturating_add(1) };
        if is_courtesy {
            self.last_courtesy = index;
        }
        self.starts_left -= 1;
        if self.starts_left == 0 {
            self.stop();
        }
        Some((index, delivery))
    }

    pub fn finish(&mut self, index: usize, receipt: Receipt, outcome: Outcome, started_at: Instant) {
        let lane = &mut self.lanes[index];
        let had_slot = lane.running.remove(&receipt);
        // If it is neither, shutdown has given it back.
        if !had_slot && !lane.aside.remove(&receipt) {
            return;
        }
        self.active_at = Instant::now();
        if had_slot {
            self.running -= 1;
            lane.prefetch.count(self.active_at - started_at);
        }
        let totals = Totals { handled: outcome.is_handled().into(), failed: outcome.has_failed.into() };
        lane.decide(receipt, outcome.fate, outcome.again_in);
        self.count(index, totals);
    }

    fn count(&mut self, index: usize, Totals { handled, failed }: Totals) {
        for totals in [&mut self.totals, &mut self.lanes[index].totals] {
            totals.handled += handled;
            totals.failed += failed;
        }
        if self.totals.failed >= self.failure_limit {
            self.stop();
        }
    }

    /// Frees the slot of a message that waits in a batch.
    pub fn step_aside(&mut self, index: usize, receipt: Receipt, started_at: Instant) {
        let lane = &mut self.lanes[index];
        if lane.running.remove(&receipt) {
            self.running -= 1;
            lane.aside.insert(receipt);
            lane.prefetch.count(started_at.elapsed());
        }
    }

    pub fn set_paused(&mut self, index: usize, is_paused: bool) {
        self.lanes[index].is_paused = is_paused;
        if is_paused {
            self.lanes[index].give_back();
            self.solo.lane.take_if(|solo| *solo == index);
        }
    }

    pub fn demand(&self, index: usize) -> Option<(Limit, Company)> {
        let lane = &self.lanes[index];
        if let Some(solo) = self.solo.lane {
            let is_quiet = self.lanes.iter().all(|lane| lane.is_clear() && !lane.is_claiming)
                || (self.in_progress() == 0 && lane.is_clear() && self.active_at.elapsed() > solo::PATIENCE);
            return (solo == index && is_quiet).then_some((Limit { count: 1, bytes: 1 }, Company::Alone));
        }
        let free = (self.slots - self.running).min(lane.slots.saturating_sub(lane.running.len()));
        let free = match self.turn() {
            _ if lane.supply == Supply::Stalled => free.max(1),
            Some((turn, is_courtesy)) if turn == index => {
                if is_courtesy {
                    free.min(1)
                } else {
                    free
                }
            }
            _ => 0,
        };
        let limit = lane.demand(free)?;
        let allowed = usize::try_from(self.starts_left).unwrap_or(usize::MAX).saturating_sub(lane.reserved());
        (allowed > 0).then_some((Limit { count: limit.count.min(allowed), ..limit }, Company::Shared))
    }

    pub fn issue_ticket(&mut self, index: usize) -> Option<Ticket> {
        let lane = &mut self.lanes[index];
        lane.prefetch.update(lane.slots);
        if lane.supply == Supply::Nothing {
            lane.supply = Supply::Likely;
        }
        let demand = self.demand(index);
        if matches!(demand, Some((_, Company::Alone))) {
            self.solo.begin();
        }
        let postponement = self.solo.postponement();
        let lane = &mut self.lanes[index];
        (lane.is_claiming, lane.fetcher_waits) = (demand.is_some(), demand.is_none());
        demand.map(|(limit, company)| Ticket {
            limit,
            company,
            postponement,
            epoch: lane.epoch,
            issued_at: Instant::now(),
        })
    }

    pub fn deliver(&mut self, index: usize, ticket: Ticket, arrival: Arrival) {
        let (now, patience) = (Instant::now(), self.patience());
        let is_alone = ticket.company == Company::Alone && self.solo.lane == Some(index);
        if is_alone && !arrival.has_suspect {
            self.solo.lane = None;
        } else if arrival.has_suspect && self.solo.lane.is_none() && !self.lanes[index].is_paused {
            self.solo.request(index);
            self.lanes.iter_mut().for_each(Lane::give_back);
        }

        let lane = &mut self.lanes[index];
        (lane.is_claiming, lane.is_dry, lane.awaited_since) = (false, !arrival.more, None);
        lane.supply = match () {
            () if now - ticket.issued_at > patience => Supply::Stalled,
            () if arrival.more => Supply::Likely,
            () => Supply::Nothing,
        };
        if arrival.runnable.is_empty() && arrival.lapsed.is_empty() && arrival.removed.is_empty() {
            lane.emptied_at = Some(ticket.issued_at);
            return;
        }
        self.active_at = now;
        let is_in_order = ticket.epoch == lane.epoch && arrival.lapsed.is_empty();
        let may_run = !self.is_stopping && !lane.is_paused && (is_alone || (self.solo.lane.is_none() && is_in_order));
        for delivery in arrival.runnable {
            lane.hold(delivery.receipt, delivery.encoded.body.len(), ticket.issued_at);
            if may_run { lane.push(delivery, now) } else { lane.send_back(delivery.receipt, Fate::Release) }
        }
        for (receipt, fate) in arrival.lapsed {
            lane.hold(receipt, 0, ticket.issued_at);
            lane.send_back(receipt, fate);
        }
        for (receipt, fate) in arrival.removed {
            lane.hold(receipt, 0, ticket.issued_at);
            lane.decide(receipt, fate, ticket.postponement);
        }
        self.count(index, Totals { handled: 0, failed: arrival.parked });
    }

    pub fn claim_failed(&mut self, index: usize) {
        self.solo.lane.take_if(|solo| *solo == index);
        let lane = &mut self.lanes[index];
        (lane.is_claiming, lane.awaited_since, lane.supply) = (false, None, Supply::Stalled);
    }

    pub fn settled(&mut self, index: usize, receipts: &[Receipt]) {
        let lane = &mut self.lanes[index];
        if let Some(wait) = receipts.iter().filter_map(|&receipt| lane.forget(receipt)).max() {
            // The margin covers a backend's rounding.
            let due = Instant::now().checked_add(wait + lane.lateness + Duration::from_millis(5));
            self.retries_due = self.retries_due.max(due.unwrap_or(self.retries_due));
        }
    }

    /// Acts on what has taken too long.
    pub fn tidy(&mut self) {
        let (now, patience) = (Instant::now(), self.patience());
        if let Some((turn, _)) =
            self.turn().filter(|&(turn, _)| self.running < self.slots && self.lanes[turn].reserved() == 0)
        {
            self.lanes[turn].awaited_since.get_or_insert(now);
        }
        if self.in_progress() > 0 {
            self.solo.postpone_if_overdue(now);
        }
        for lane in &mut self.lanes {
            if lane.longest_wait(now) > GIVE_BACK_AFTER {
                lane.give_back();
            }
            if lane.awaited_since.take_if(|since| now - *since > patience).is_some() {
                lane.supply = Supply::Stalled;
            }
        }
        if self.in_progress() == 0 && now - self.active_at > solo::PATIENCE * 3 {
            self.solo.lane = None;
        }
    }

    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.lanes.iter_mut().for_each(Lane::give_back);
    }

    /// Gives back what is still running, and returns how much that is.
    pub fn abandon(&mut self) -> usize {
        let count = self.in_progress();
        for lane in &mut self.lanes {
            lane.fates.extend(lane.running.drain().chain(lane.aside.drain()).map(|receipt| (receipt, Fate::Release)));
        }
        self.running = 0;
        count
    }

    /// How many messages have started and not ended.
    pub fn in_progress(&self) -> usize {
        self.running + self.lanes.iter().map(|lane| lane.aside.len()).sum::<usize>()
    }
}
