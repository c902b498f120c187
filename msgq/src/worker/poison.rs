//! Finds the message that kills its workers, and spares its neighbours.
//!
//! A first lapsed lease costs nothing. After a second the message is a suspect and runs alone. Two
//! lapses while alone park it, on its fifth delivery.

use std::time::Duration;

use super::{Engine, Fate, Record, Source};
use crate::message::Due;
use crate::message::event::MessageFailed;
use crate::serializer::Headers;
use crate::serializer::headers::{LAPSES, SUSPECT_AT, lapses};
use crate::transport::{Company, Delivery};

const PARK_AT: u32 = 4;

pub(super) fn clear(headers: &mut Headers) {
    headers.remove(LAPSES);
}

/// The count of lapses, with the one that this delivery reports.
fn lapses_now(delivery: &Delivery) -> u32 {
    let before = lapses(&delivery.encoded.headers);
    let counts = delivery.lapsed.is_some_and(|company| company == Company::Alone || before < SUSPECT_AT);
    before.saturating_add(counts.into())
}

pub(super) fn is_suspect(delivery: &Delivery) -> bool {
    lapses_now(delivery) >= SUSPECT_AT
}

pub(super) fn is_poison(delivery: &Delivery) -> bool {
    lapses_now(delivery) >= PARK_AT
}

/// Records a lapse before the message runs again, since that run may kill this process too.
///
/// With no delay it keeps its place in the queue.
pub(super) fn requeue(source: &Source, mut delivery: Delivery, delay: Option<Duration>) -> Fate {
    let lapses = lapses_now(&delivery).to_string();
    delivery.encoded.headers.insert(LAPSES.into(), lapses);
    let due = delay.map(Due::After).or(delivery.due_at.map(Due::At)).unwrap_or(Due::NOW);
    Fate::put_back(source, delivery, due)
}

pub(super) fn park(engine: &Engine, source: &Source, delivery: Delivery) -> (Fate, MessageFailed) {
    let lapses = lapses_now(&delivery);
    let error = format!("its worker died or lost the lease {lapses} times, twice while it ran alone");
    let record = Record::open(engine, delivery);
    let attempts = record.envelope.retry_count().saturating_add(lapses);
    record.abandon(source, source.name(), error, attempts)
}
