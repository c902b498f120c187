//! Holds a message to its limits before it runs. One that must wait goes back to its transport.

use std::time::Duration;

use super::attempt::Outcome;
use super::{Engine, Record, Source};
use crate::bus::limits::{self, Refusal};
use crate::flow::Seat;
use crate::message::{Due, Envelope, Error, Result};
use crate::serializer::headers::TURN;
use crate::store::AFTER_OUTAGE;

pub(super) fn has_limits(source: &Source, envelope: &Envelope) -> bool {
    source.limiter.is_some() || envelope.kind.has_limits()
}

/// Lets the message run, with the seat to hold meanwhile if it needs one.
pub(super) async fn admit(source: &Source, record: &Record<'_>) -> Result<Result<Option<Seat>, Refusal>> {
    let turn = record.delivery.encoded.headers.get(TURN).and_then(|turn| turn.parse().ok());
    match limits::take(&record.engine.core, &source.endpoint, source.limiter.as_ref(), &record.envelope, turn).await {
        Err(error @ Error::Backend { .. }) => {
            tracing::warn!(%error, "cannot check a message's limits; trying again");
            Ok(Err(Refusal::Wait(AFTER_OUTAGE, None)))
        }
        taken => taken,
    }
}

pub(super) fn refused(refusal: Refusal, source: &Source, mut record: Record<'_>) -> Outcome {
    let Refusal::Wait(wait, turn) = refusal else {
        let due = record.delivery.due_at.map_or(Due::NOW, Due::At);
        return record.put_back(source, due).into();
    };
    record.delivery.encoded.headers.extend(turn.map(|turn| (TURN.into(), turn.to_string())));
    Outcome { again_in: Some(wait), ..record.put_back(source, Due::After(wait)).into() }
}

impl Source {
    /// How many messages its rate limit would let start now. If none, it says how long until one may.
    pub(crate) async fn allowance(&self, engine: &Engine) -> Result<Result<usize, Duration>> {
        match self.limiter.as_ref().zip(engine.core.stores.for_limits(&self.endpoint)) {
            Some((limiter, store)) => Ok(limiter.peek(store, "").await?.map(|count| count as usize)),
            None => Ok(Ok(usize::MAX)),
        }
    }
}
