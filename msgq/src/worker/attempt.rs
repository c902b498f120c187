//! One delivery, from bytes to its fate.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tracing::Instrument;

use super::request::Request;
use super::verdict::{Verdict, verdict};
use super::{Engine, Fate, Record, Source, admit};
use crate::bus::{Bus, Call, Host, Replies, trace};
use crate::flow::Seat;
use crate::message::event::{MessageFailed, MessageHandled, MessageReceived, MessageRetried};
use crate::message::stamp::{AmqpStamp, BusNameStamp, ReceivedStamp, SentToFailureTransportStamp};
use crate::message::{BoxError, Envelope, Error, HandlerError, Result, text};
use crate::scheduler::{self, Scheduled, Tick};
use crate::serializer::{Encoded, UnknownType, headers};
use crate::transport::Delivery;

#[derive(Clone, Copy)]
pub(crate) struct Attempt<'a> {
    pub engine: &'a Engine,
    pub source: &'a Source,
    /// Overrides the message's own bus.
    pub bus: Option<&'a Bus>,
    pub host: &'a Arc<Host>,
}

pub(crate) struct Outcome {
    pub fate: Fate,
    pub has_failed: bool,
    /// The wait before a retry or the end of a snooze.
    pub again_in: Option<Duration>,
    /// The name of its type, if it went to its bus.
    pub ran: Option<&'static str>,
}

impl Outcome {
    pub fn is_handled(&self) -> bool {
        !self.has_failed && self.fate.is_done()
    }
}

impl From<Fate> for Outcome {
    fn from(fate: Fate) -> Self {
        Self { fate, has_failed: false, again_in: None, ran: None }
    }
}

impl<'a> Attempt<'a> {
    pub async fn run(self, delivery: Delivery) -> Outcome {
        let request = Request::of(self.source, &delivery.encoded.headers);
        if request.as_ref().is_some_and(|request| request.has_expired(&self.engine.core.clock)) {
            tracing::debug!("dropped a request whose caller has given up");
            return Fate::Ack.into();
        }
        let opened = self.engine.core.stamps.open(&delivery.encoded.headers);
        let mut record = Record { engine: self.engine, delivery, envelope: opened.envelope };
        if let Err(error) =
            opened.fault.map_or_else(|| self.decode(&record.delivery.encoded, &mut record.envelope), Err)
        {
            return self.unreadable(record, &error);
        }

        // A message from another system would get a new id with each delivery, so it is stored with one first.
        if !opened.has_id && request.is_none() && self.engine.core.relies_on_ids() {
            return record.again(self.source, Duration::ZERO).into();
        }

        let mut seat = None;
        if admit::has_limits(self.source, &record.envelope) {
            match Box::pin(admit::admit(self.source, &record)).await {
                Ok(Ok(taken)) => seat = taken,
                Ok(Err(refusal)) => return admit::refused(refusal, self.source, record),
                Err(error) => return self.failed(record, &error, request),
            }
        }

        let (core, envelope) = (&self.engine.core, &mut record.envelope);
        let replies = request.as_ref().map(|_| Replies::new(envelope.kind));
        let (span, ran) = (
            trace::handling(envelope, self.source.name(), &record.delivery.encoded.headers),
            Some(envelope.message_name()),
        );
        core.emit(|| MessageReceived { envelope: envelope.clone(), transport: self.transport() });
        let result = pin!(self.dispatch(envelope, replies.as_ref())).instrument(span.clone()).await;

        Seat::release(seat).await;
        let _entered = span.enter();
        let outcome = match result.and_then(|()| replies.map(Replies::into_json).transpose()) {
            Ok(reply) => {
                tracing::debug!("handled");
                let done = record.done(self.source);
                core.emit(|| MessageHandled { envelope: record.envelope, transport: self.transport() });
                request.zip(reply).map_or(done, |(request, reply)| request.answer(Ok(reply))).into()
            }
            Err(error) => self.failed(record, &error, request),
        };
        trace::note_end(&span, outcome.has_failed);
        Outcome { ran, ..outcome }
    }

    fn transport(self) -> Arc<str> {
        Arc::clone(&self.source.endpoint.name)
    }

    /// Puts the message into its envelope. A parked one is read as its first transport would read it.
    fn decode(self, encoded: &Encoded, envelope: &mut Envelope) -> Result<(), BoxError> {
        let parked = envelope.last::<SentToFailureTransportStamp>().filter(|_| self.source.holds_failures);
        let origin = parked.and_then(|stamp| self.engine.source(&stamp.original_transport));
        let endpoint = &origin.map_or(self.source, |origin| origin).endpoint;

        let decoded = catch_unwind(AssertUnwindSafe(|| endpoint.serializer.decode(encoded)));
        let Envelope { kind, message, mut stamps, .. } =
            decoded.map_err(|panic| HandlerError::from_panic(panic).to_string())??;
        // The header is up to date; stamps inside the body are as they were at dispatch.
        stamps.retain(|own| envelope.stamps.iter().all(|stored| stored.kind.id != own.kind.id));
        envelope.stamps.splice(..0, stamps);
        let task = envelope.destination().filter(|_| message.is::<Tick>());
        if let Some(task) = task.filter(|task| !scheduler::is_known(&self.engine.core, task)) {
            return Err(UnknownType(task.into()).into());
        }
        (envelope.kind, envelope.message) = (kind, message);
        if let Some(routing_key) = encoded.headers.get(headers::ROUTING_KEY) {
            envelope.add(AmqpStamp::new(routing_key));
        }
        envelope.add(ReceivedStamp::new(Arc::clone(&endpoint.name)));
        Ok(())
    }

    async fn dispatch(self, envelope: &mut Envelope, replies: Option<&Replies>) -> Result<()> {
        let bus = match (self.bus, envelope.last::<BusNameStamp>()) {
            (Some(bus), _) => bus.clone(),
            (None, Some(stamp)) => Bus::find(&self.engine.core, &stamp.bus_name)?,
            (None, None) => Bus::default_of(&self.engine.core),
        };
        let tick = Scheduled::of(&self.engine.core, envelope);
        let run = pin!(bus.run(envelope, Call { host: Some(self.host), replies, ..Call::default() }));
        match tick {
            Some(tick) => Box::pin(tick.guard(&self.source.endpoint, run)).await,
            None => run.await,
        }
    }

    fn unreadable(self, record: Record<'a>, error: &BoxError) -> Outcome {
        let id = record.envelope.id();
        let record = match error.is::<UnknownType>() {
            false => record,
            true => match record.defer(self.source) {
                Ok(fate) => {
                    tracing::warn!(%id, %error, "left a message for other workers");
                    return fate.into();
                }
                Err(record) => *record,
            },
        };
        let _entered = tracing::info_span!("message", %id).entered();
        self.give_up(record, format!("cannot read the message: {}", text::with_causes(&**error)))
    }

    fn failed(self, mut record: Record<'a>, error: &Error, request: Option<Request>) -> Outcome {
        let (core, source) = (&self.engine.core, self.source);
        // A strategy that panics allows no retry.
        let strategy = || catch_unwind(AssertUnwindSafe(|| source.retry.delay(&record.envelope, error))).ok()?;
        let verdict = verdict(error, strategy);
        // Its caller is waiting, and can ask again.
        if let Some(request) = request.filter(|_| !matches!(verdict, Verdict::Snooze(_))) {
            let kept = record.note_error(&error.to_string());
            tracing::warn!(error = %self.report(&mut record, error.to_string(), false), "failed, and its caller is told");
            return Outcome { fate: request.answer(Err(kept)), has_failed: true, again_in: None, ran: None };
        }
        match verdict {
            Verdict::Park => self.give_up(record, error.to_string()),
            Verdict::Snooze(delay) => {
                Outcome { fate: record.again(source, delay), has_failed: false, again_in: Some(delay), ran: None }
            }
            Verdict::Retry(delay) => {
                let retry = record.envelope.retry_count().saturating_add(1);
                let error = self.report(&mut record, error.to_string(), true);
                tracing::warn!(retry, delay = format_args!("{delay:.1?}"), %error, "failed, and will be retried");
                record.note_retry(retry);
                core.emit(|| MessageRetried { envelope: record.envelope.clone(), transport: self.transport(), delay });
                Outcome { fate: record.again(source, delay), has_failed: true, again_in: Some(delay), ran: None }
            }
        }
    }

    fn give_up(self, mut record: Record<'a>, error: String) -> Outcome {
        let attempts = record.envelope.retry_count().saturating_add(1);
        let error = self.report(&mut record, error, false);
        let parked_in = self.source.failures.as_ref().map(|failures| &*failures.name);
        tracing::error!(attempts, parked_in, %error, "failed for good");
        Outcome { fate: record.park(self.source, attempts), has_failed: true, again_in: None, ran: None }
    }

    /// Stamps the error and tells the listeners. Returns its text for the log.
    fn report(self, record: &mut Record<'a>, error: String, will_retry: bool) -> String {
        let for_log = text::printable(&record.note_error(&error));
        let envelope = &record.envelope;
        self.engine.core.emit(|| MessageFailed {
            envelope: envelope.clone(),
            transport: self.transport(),
            error,
            will_retry,
        });
        for_log
    }
}
