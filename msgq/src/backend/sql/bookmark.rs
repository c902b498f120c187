//! Lets a run of claims go on from where the last one ended.
//!
//! A claim from the head of a PostgreSQL queue passes every row that is in flight, and every dead one
//! that an old snapshot keeps. So only a tenth of the time goes to those, which find the messages
//! that have come back or were committed late.

use std::time::Instant;

use parking_lot::Mutex;

use super::rows::rank_of;
use crate::transport::{Action, Claim, Due, Settlement};

/// The rank, due time and id of a row.
pub(super) type Place = [i64; 3];

/// With the time until which it may be used.
#[derive(Default)]
pub(super) struct Bookmark(Mutex<Option<(Place, Instant)>>);

impl Bookmark {
    pub fn place(&self) -> Option<Place> {
        self.0.lock().filter(|(_, until)| *until > Instant::now()).map(|(place, _)| place)
    }

    /// Notes a claim that began at `start`, after the place `from`.
    pub fn advance(&self, from: Option<Place>, start: Instant, claim: &mut Claim) {
        let mut mark = self.0.lock();
        let until = if from.is_some() { mark.map(|(_, until)| until) } else { Some(start + start.elapsed() * 10) };
        let last = claim.deliveries.last().filter(|_| claim.more);
        let place = last.and_then(|last| {
            Some([rank_of(last.priority), last.due_at?.as_millisecond(), last.receipt.message.cast_signed()])
        });
        *mark = place.zip(until);
        claim.more |= from.is_some();
    }

    /// What a worker puts back at the head must not be overtaken.
    pub fn note(&self, settlements: &[Settlement]) {
        let goes_back = |one: &Settlement| match &one.action {
            Action::Ack => false,
            Action::Release => true,
            Action::Replace(replacements) => replacements.iter().any(|one| matches!(one.message.due, Due::At(_))),
        };
        self.0.lock().take_if(|_| settlements.iter().any(goes_back));
    }
}
