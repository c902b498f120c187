//! Writes the next state of a stored message. Its body is never touched.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::{Engine, Fate, Source, poison};
use crate::flow::unique::Key;
use crate::message::event::MessageFailed;
use crate::message::stamp::{ErrorDetailsStamp, HandledStamp, RedeliveryStamp, SentToFailureTransportStamp};
use crate::message::{Due, Envelope, Stamp, text};
use crate::serializer::{Encoded, StampCodec, TYPE_HEADER, headers};
use crate::transport::{Delivery, Outgoing};

/// With these, the record of any number of failures fits the room that dispatch leaves in the header.
const MAX_ERROR_BYTES: usize = 4096;
const ERRORS_KEPT: usize = 3;
const RETRIES_KEPT: usize = 10;

/// When a worker first met the message and did not know its type.
const UNKNOWN_SINCE: &str = "msgq-unknown-since";

/// A stored message, with the stamps to store next.
pub(crate) struct Record<'a> {
    pub engine: &'a Engine,
    pub delivery: Delivery,
    pub envelope: Envelope,
}

impl<'a> Record<'a> {
    /// Reads the id and stamps, and leaves the message undecoded.
    pub fn open(engine: &'a Engine, delivery: Delivery) -> Self {
        let envelope = engine.core.stamps.open(&delivery.encoded.headers).envelope;
        Self { engine, delivery, envelope }
    }

    fn now(&self) -> Timestamp {
        self.engine.core.clock.now()
    }

    /// Returns the text as it is kept.
    pub fn note_error(&mut self, error: &str) -> String {
        // Control characters take six bytes each in JSON.
        let room = if error.contains(|c: char| c.is_control() && !c.is_whitespace()) {
            MAX_ERROR_BYTES / 4
        } else {
            MAX_ERROR_BYTES
        };
        let stamp = ErrorDetailsStamp { message: text::shorten(error.into(), room) };
        if self.envelope.last() != Some(&stamp) {
            add_keeping(&mut self.envelope, stamp.clone(), ERRORS_KEPT);
        }
        stamp.message
    }

    pub fn note_retry(&mut self, retry_count: u32) {
        let stamp = RedeliveryStamp { retry_count, redelivered_at: self.now() };
        add_keeping(&mut self.envelope, stamp, RETRIES_KEPT);
    }

    /// Returns the message to its transport, to run again after `delay`.
    pub fn again(self, source: &Source, delay: Duration) -> Fate {
        let key = self.key(source);
        Fate::Move(Arc::clone(&source.endpoint), self.rewritten(Due::After(delay))).after(key, Some(delay))
    }

    /// Returns the message to its transport as it came.
    pub fn put_back(self, source: &Source, due: Due) -> Fate {
        let (key, delay) = (self.key(source), self.engine.core.clock.wait_for(due));
        Fate::put_back(source, self.delivery, due).after(key, Some(delay))
    }

    /// The fate of a message that is handled.
    pub fn done(&self, source: &Source) -> Fate {
        Fate::Ack.after(self.key(source), None)
    }

    fn key(&self, source: &Source) -> Option<Key> {
        Key::of(self.engine.core.stores.for_keys(&source.endpoint), self.envelope.id(), &self.delivery.encoded.headers)
    }

    /// Moves the message to the failure transport.
    pub fn park(self, source: &Source, attempts: u32) -> Fate {
        self.park_for(source, source.name(), attempts)
    }

    /// Parks a message that no handler has failed, and returns the event to tell the listeners.
    pub fn abandon(mut self, source: &Source, origin: &str, error: String, attempts: u32) -> (Fate, MessageFailed) {
        self.note_error(&error);
        tracing::error!(id = %self.envelope.id(), transport = source.name(), error, "parked a message");
        self.engine.observers.note_abandoned(source);
        let (envelope, transport) = (self.envelope.clone(), Arc::clone(&source.endpoint.name));
        (self.park_for(source, origin, attempts), MessageFailed { envelope, transport, error, will_retry: false })
    }

    /// A replay will send it to `origin`.
    fn park_for(mut self, source: &Source, origin: &str, attempts: u32) -> Fate {
        let Some(failures) = &source.failures else { return Fate::Release };
        let earlier = self.envelope.last::<SentToFailureTransportStamp>().filter(|_| source.holds_failures);
        let message_name = match self.envelope.kind.stored.json {
            Some(_) => Some(self.envelope.message_name().into()),
            None => self.delivery.encoded.headers.get(TYPE_HEADER).map(|name| text::shorten(name.clone(), 200)),
        };
        let stamp = SentToFailureTransportStamp {
            original_transport: earlier.map_or(origin, |stamp| &stamp.original_transport).into(),
            failed_at: self.now(),
            attempts: attempts.saturating_add(earlier.map_or(0, |stamp| stamp.attempts)),
            message_name,
        };
        add_keeping(&mut self.envelope, stamp, 1);
        // A broker would drop it from the failure queue when its time is up.
        self.delivery.encoded.headers.remove(headers::EXPIRES_AT);
        // A worker on the failure transport counts its retries from the start.
        self.note_retry(0);
        let key = self.key(source);
        self.delivery.encoded.headers.remove(headers::UNIQUE);
        if self.delivery.encoded.headers.contains_key(headers::ROUTING_KEY) {
            self.delivery.encoded.headers.insert(headers::PARKED.into(), String::new());
        }
        Fate::Move(Arc::clone(failures), self.rewritten(Due::NOW)).after(key, None)
    }

    /// A parked message, with fresh retries. Handlers that have succeeded stay done.
    pub fn replayed(mut self) -> Outgoing {
        self.envelope.forget_failures();
        // Its caller is long gone. As a request it would be dropped at its next failure.
        self.delivery.encoded.headers.remove(headers::REPLY_TO);
        self.delivery.encoded.headers.remove(headers::PARKED);
        let mut message = self.rewritten(Due::NOW);
        StampCodec::restore(&mut message.encoded.headers);
        message
    }

    /// Leaves a message of an unknown type to other workers, or gives it back once the grace has run out.
    pub fn defer(mut self, source: &Source) -> Result<Fate, Box<Self>> {
        let (now, headers) = (self.now(), &mut self.delivery.encoded.headers);
        let since = headers.get(UNKNOWN_SINCE).and_then(|since| since.parse().ok()).unwrap_or(now);
        let waited = now.duration_since(since).try_into().unwrap_or_default();
        let left = source.unknown_type_grace.saturating_sub(waited);
        if left.is_zero() {
            return Err(Box::new(self));
        }
        headers.insert(UNKNOWN_SINCE.into(), since.to_string());
        // Soon at first, for a rolling deploy; then slowly, so that a backlog of them costs little.
        let delay = (waited / 8).clamp(Duration::from_secs(1), Duration::from_secs(15)).min(left);
        Ok(self.put_back(source, Due::After(delay)))
    }

    fn rewritten(mut self, due: Due) -> Outgoing {
        let encoded = &mut self.delivery.encoded;
        encoded.headers.remove(UNKNOWN_SINCE);
        encoded.headers.remove(headers::TURN);
        poison::clear(&mut encoded.headers);
        if let Err(error) = StampCodec::write(&self.envelope, &mut encoded.headers) {
            tracing::warn!(id = %self.envelope.id(), %error, "only msgq's own stamps of this attempt are kept");
            write_essentials(self.engine, &self.envelope, encoded);
        }
        self.delivery.into_outgoing(due)
    }
}

/// Stores the stamps as they were received, with the record of this attempt. If even those are too
/// large the record goes alone, because without it the message would be retried for ever.
fn write_essentials(engine: &Engine, envelope: &Envelope, encoded: &mut Encoded) {
    let mut record = envelope.clone();
    record.stamps.retain(|slot| {
        let is_failure = slot.is::<ErrorDetailsStamp>() || slot.is::<SentToFailureTransportStamp>();
        is_failure || slot.is::<RedeliveryStamp>() || slot.is::<HandledStamp>()
    });
    let mut received = Envelope { id: envelope.id(), ..engine.core.stamps.open(&encoded.headers).envelope };
    received.forget_failures();
    received.remove::<HandledStamp>();
    received.stamps.extend_from_slice(&record.stamps);
    _ = StampCodec::write(&received, &mut encoded.headers)
        .or_else(|_| StampCodec::write(&record, &mut encoded.headers));
}

/// Adds a stamp, and keeps only the newest `count` of its type.
fn add_keeping<S: Stamp>(envelope: &mut Envelope, stamp: S, count: usize) {
    envelope.add(stamp);
    let mut left = envelope.all::<S>().count();
    envelope.retain::<S>(|_| {
        left -= 1;
        left < count
    });
}
