//! The options of a dispatch.

use std::time::Duration;

use futures_util::future::BoxFuture;

use super::{Bus, Call};
use crate::message::stamp::{
    DeduplicateStamp, DelayStamp, DestinationStamp, DispatchAfterCurrentBusStamp, DuplicateStamp, HandledStamp,
    MetadataStamp, PriorityStamp, ReceivedStamp, ScheduledStamp, SentStamp, TransportNamesStamp,
};
use crate::message::{Envelope, IntoTimestamp, MessageId, Result, Stamp, StampSlot};

/// A dispatch that has not begun. Set its options, then await it.
#[must_use = "nothing is dispatched until this is awaited"]
pub struct Dispatch<Payload = Envelope> {
    pub(super) bus: Bus,
    pub(super) payload: Payload,
    pub(super) stamps: Vec<StampSlot>,
}

impl<Payload> Dispatch<Payload> {
    pub(super) fn new(bus: &Bus, payload: Payload) -> Self {
        Self { bus: bus.clone(), payload, stamps: Vec::new() }
    }

    /// Adds a stamp.
    pub fn with(mut self, stamp: impl Stamp) -> Self {
        self.stamps.push(StampSlot::new(stamp));
        self
    }

    /// Delivers the message no sooner than `delay` from now. It needs a route.
    pub fn delay(self, delay: Duration) -> Self {
        self.with(DelayStamp::new(delay))
    }

    /// Delivers the message no sooner than `time`. It needs a route.
    pub fn at(self, time: impl IntoTimestamp) -> Self {
        self.with(DelayStamp::until(time))
    }

    /// From 0, the default, to 9. Higher goes first among messages that no worker has claimed.
    pub fn priority(self, priority: u8) -> Self {
        self.with(PriorityStamp { priority })
    }

    /// Sends the message to this transport instead of its route. Call it again to add another.
    pub fn via(self, transport: impl Into<String>) -> Self {
        let earlier = self.stamps.iter().rev().find_map(StampSlot::get::<TransportNamesStamp>);
        let mut transport_names = earlier.map(|stamp| stamp.transport_names.clone()).unwrap_or_default();
        transport_names.push(transport.into());
        self.with(TransportNamesStamp { transport_names })
    }

    /// Chooses among handlers that declare a `destination`.
    pub fn destination(self, destination: impl Into<String>) -> Self {
        self.with(DestinationStamp { destination: destination.into() })
    }

    /// Adds an entry that [`Envelope::metadata`] reads.
    pub fn metadata(self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.with(MetadataStamp { key: key.into(), value: value.into() })
    }

    /// Skips the dispatch while a message with this key waits, runs or awaits a retry. It needs a route.
    ///
    /// [`Envelope::was_duplicate`] tells. A crash may let a duplicate through, but never swallows a message.
    pub fn unique(self, key: impl Into<String>) -> Self {
        self.with(DeduplicateStamp { key: key.into() })
    }

    /// Inside a handler, holds the message until the outermost dispatch has succeeded.
    pub fn after_current_bus(self) -> Self {
        self.with(DispatchAfterCurrentBusStamp)
    }
}

impl Dispatch {
    pub(super) async fn run(self, call: Call<'_>) -> Result<Envelope> {
        let Self { bus, payload: mut envelope, stamps } = self;
        prepare(&mut envelope, &stamps, call);
        bus.run(&mut envelope, call).await?;
        Ok(envelope)
    }
}

/// Adds a call's options. An envelope that has been through a bus becomes a new message, or else
/// its id and stamps would make a worker skip it.
pub(super) fn prepare(envelope: &mut Envelope, options: &[StampSlot], call: Call<'_>) {
    let is_trace =
        |slot: &StampSlot| slot.is::<SentStamp>() || slot.is::<HandledStamp>() || slot.is::<DuplicateStamp>();
    let is_wish =
        |slot: &StampSlot| slot.is::<TransportNamesStamp>() || slot.is::<DelayStamp>() || slot.is::<DeduplicateStamp>();
    envelope.stamps.extend_from_slice(options);
    // A received envelope is never routed, unless the caller has since asked to queue it.
    let received = envelope.stamps.iter().rposition(|slot| slot.is::<ReceivedStamp>());
    let needs_queue = |slot: &StampSlot| is_wish(slot) || slot.is::<PriorityStamp>();
    let requeued = received.filter(|&at| call.staged.is_some() || envelope.stamps[at..].iter().any(needs_queue));
    if let Some(at) = requeued {
        envelope.stamps.extract_if(..at, |slot| is_wish(slot)).for_each(drop);
        envelope.remove::<ReceivedStamp>();
    }
    if requeued.is_some() || envelope.stamps.iter().any(is_trace) {
        envelope.id = MessageId::generate();
        envelope.stamps.retain(|slot| !is_trace(slot) && !slot.is::<ScheduledStamp>());
        envelope.forget_failures();
    }
}

impl IntoFuture for Dispatch {
    type Output = Result<Envelope>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run(Call::default()))
    }
}
