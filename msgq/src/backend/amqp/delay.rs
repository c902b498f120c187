//! Delays with no plugin: a cascade of queues, each holding every message twice as long as the next.
//!
//! A delay's binary digits are headers. Level `n` keeps a message whose digit `n` is set, and passes
//! any other on at once. All messages in one queue wait equally long, so none is held up by another.
//! They are quorum queues, because only those dead-letter at least once.
//!
//! Such a queue stops once 32 of its messages cannot be passed on. So the last one, the exit, belongs
//! to one destination, and a full queue or a key that matches nothing holds up no other.

use std::ops::Range;
use std::time::Duration;

use lapin::ExchangeKind;
use lapin::types::{AMQPValue, FieldTable};

use super::broker::{Broker, short};
use super::topology::{Binding, Exchange, Queue, Topology, count, string, table};
use crate::transport::{BackendError, BackendErrorKind, BackendResult};

/// The last level waits 8.7 years, and RabbitMQ allows 10.
pub(super) const LEVELS: u32 = 34;
const STEP_MILLIS: u64 = 32;
/// Each level that keeps a message adds a write to disk.
pub(super) const LATENESS: Duration = Duration::from_secs(1);
pub(super) const HEADER_PREFIX: &str = "msgq-delay-";
const TO: &str = "msgq-delay-to";

/// Where a message goes when its delay is over.
pub(super) enum To<'a> {
    Exchange(&'a str),
    Queue(&'a str),
}

impl To<'_> {
    fn header(&self) -> AMQPValue {
        match self {
            Self::Exchange(name) => string(&format!("exchange {name}")),
            Self::Queue(name) => string(&format!("queue {name}")),
        }
    }

    pub fn exit_name(&self) -> String {
        match self {
            Self::Exchange(name) => format!("{name}.due-to-route"),
            Self::Queue(name) => format!("{name}.due"),
        }
    }
}

/// The exchange and queue of a level. The one below level 0 delivers.
pub(super) fn level_name(topology: &Topology, level: Option<u32>) -> String {
    level.map_or_else(
        || format!("{}.due", topology.delay_prefix),
        |level| format!("{}.{level:02}", topology.delay_prefix),
    )
}

/// Adds a delay's headers, and returns the level to publish to.
pub(super) fn route(delay: Duration, to: &To<'_>, headers: &mut FieldTable) -> BackendResult<u32> {
    let steps = delay.as_nanos().div_ceil(u128::from(STEP_MILLIS) * 1_000_000).max(1);
    if steps >> LEVELS != 0 {
        return Err(BackendError::refused("RabbitMQ can delay a message for 17 years at most; use an `outbox`"));
    }
    for level in (0..LEVELS).filter(|level| steps >> level & 1 == 1) {
        headers.insert(short(&format!("{HEADER_PREFIX}{level}"))?, AMQPValue::Boolean(true));
    }
    headers.insert(TO.into(), to.header());
    Ok(steps.ilog2())
}

fn waiting_room(millis: u64, then: &To<'_>) -> FieldTable {
    let mut arguments = table([
        ("x-queue-type", string("quorum")),
        ("x-message-ttl", AMQPValue::LongLongInt(millis.cast_signed())),
        ("x-dead-letter-exchange", string(if let To::Exchange(name) = then { name } else { "" })),
        ("x-dead-letter-strategy", string("at-least-once")),
        // With the default, the strategy above is silently ignored.
        ("x-overflow", string("reject-publish")),
    ]);
    if let To::Queue(name) = then {
        arguments.insert("x-dead-letter-routing-key".into(), string(name));
    }
    arguments
}

async fn declare_exchange(broker: &Broker, name: &str, otherwise: &str) -> BackendResult<()> {
    let arguments = table([("alternate-exchange", string(otherwise))]);
    Exchange { kind: ExchangeKind::Headers, arguments, ..Exchange::plain(name) }.declare(broker).await
}

/// Declares levels, and with level 0 the exchange that leads to the exits.
pub(super) async fn declare(broker: &Broker, topology: &Topology, levels: Range<u32>) -> BackendResult<()> {
    let channel = broker.consuming_channel().await?;
    if levels.start == 0 {
        // A message whose exit is gone is kept here, instead of blocking the cascade.
        let (due, stranded) = (level_name(topology, None), format!("{}.stranded", topology.delay_prefix));
        Exchange::plain(&stranded).declare(broker).await?;
        Queue::plain(&stranded).declare(broker).await?;
        Binding::by(FieldTable::default()).bind_queue(&channel, &stranded, &stranded).await?;
        declare_exchange(broker, &due, &stranded).await?;
    }
    for level in levels {
        let (name, below) = (level_name(topology, Some(level)), level_name(topology, level.checked_sub(1)));
        Queue::with(&name, waiting_room(STEP_MILLIS << level, &To::Exchange(&below))).declare(broker).await?;
        declare_exchange(broker, &name, &below).await?;
        let mut digit = FieldTable::default();
        digit.insert(short(&format!("{HEADER_PREFIX}{level}"))?, AMQPValue::Boolean(true));
        Binding::by(digit).bind_queue(&channel, &name, &name).await?;
    }
    Ok(())
}

/// Lets delayed messages out of the cascade, whose level 0 must exist.
pub(super) async fn declare_exit(broker: &Broker, topology: &Topology, to: &To<'_>) -> BackendResult<()> {
    let (channel, name) = (broker.consuming_channel().await?, to.exit_name());
    if let To::Queue(queue) = to {
        let is_missing = |error: &BackendError| error.kind() == BackendErrorKind::Misconfigured;
        count(&channel, queue)
            .await
            .map_err(|error| if is_missing(&error) { BackendError::refused(error) } else { error })?;
    }
    Queue::with(&name, waiting_room(1, to)).declare(broker).await?;
    Binding::by(table([(TO, to.header())])).bind_queue(&channel, &name, &level_name(topology, None)).await
}

/// The queue from which a suspect of `queue` is taken to run alone.
pub(super) fn cell_name(queue: &str) -> String {
    format!("{queue}.alone")
}

/// If the suspect's worker dies, it expires from here back into `queue`, marked with where it has been.
pub(super) async fn declare_cell(broker: &Broker, queue: &str) -> BackendResult<()> {
    Queue::with(&cell_name(queue), waiting_room(2000, &To::Queue(queue))).declare(broker).await.map(drop)
}
