//! Holds a message to its limits before it runs. One that must wait goes back to its transport.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::attempt::Outcome;
use super::{Engine, Record, Source};
use crate::flow::{Permit, Seat, Slots};
use crate::message::{Due, Envelope, Error, HandlerError, Result};
use crate::serializer::headers::TURN;
use crate::store::{AFTER_OUTAGE, NO_STORE, SharedStore, digest};

pub(super) enum Refusal {
    /// Its key is at a limit. A rate limit gives it a turn.
    Wait(Duration, Option<i64>),
    /// Another worker has used up the transport's limit since the claim.
    Overtaken,
}

pub(super) fn has_limits(source: &Source, envelope: &Envelope) -> bool {
    source.limiter.is_some() || envelope.kind.has_limits()
}

/// Lets the message run, with the seat to hold meanwhile if it needs one.
pub(super) async fn admit(source: &Source, record: &Record<'_>) -> Result<Result<Option<Seat>, Refusal>> {
    let needs_store = || Error::Config(format!("a limited message {NO_STORE}"));
    let store = record.engine.core.stores.for_limits(&source.endpoint).ok_or_else(needs_store)?;
    match take(store, source, record).await {
        Err(error @ Error::Backend { .. }) => {
            tracing::warn!(%error, "cannot check a message's limits; trying again");
            Ok(Err(Refusal::Wait(AFTER_OUTAGE, None)))
        }
        taken => taken,
    }
}

/// The limits of one key come first, so that a message which they refuse uses nothing that all keys share.
async fn take(store: &SharedStore, source: &Source, record: &Record<'_>) -> Result<Result<Option<Seat>, Refusal>> {
    let (envelope, mut seat) = (&record.envelope, None);
    let key = |key: Option<fn(&dyn std::any::Any) -> String>| {
        let key = catch_unwind(AssertUnwindSafe(|| key.map(|key| key(envelope.any_message())).unwrap_or_default()));
        key.map_err(HandlerError::from_panic)
    };
    if let Some((limit, scope, of)) = envelope.kind.concurrency {
        let slots = Slots {
            store: store.clone(),
            entry: format!("slots/{}", digest(&[scope.unwrap_or(envelope.message_name()), &key(of)?])),
        };
        match slots.take(limit, source.endpoint.capabilities.lease).await? {
            Ok(taken) => seat = Some(taken),
            Err(wait) => return Ok(Err(Refusal::Wait(wait, None))),
        }
    }
    let limiter = record.engine.core.route(envelope)?.and_then(|route| route.limiter.as_ref());
    let (mut refusal, mut own) = (None, source.limiter.as_ref());
    if let Some((limiter, (_, of))) = limiter.zip(envelope.kind.rate_limiter) {
        let turn = record.delivery.encoded.headers.get(TURN).and_then(|turn| turn.parse().ok());
        let key = key(of)?;
        // One message is one hit, also if its transport names the same limiter.
        own.take_if(|own| own.name == limiter.name && key.is_empty());
        if let Permit::Refused(wait, turn) = limiter.take(store, &key, turn).await? {
            refusal = Some(Refusal::Wait(wait, Some(turn)));
        }
    }
    if let Some(limiter) = own.filter(|_| refusal.is_none()) {
        refusal = (!limiter.take_now(store, "").await?).then_some(Refusal::Overtaken);
    }
    let Some(refusal) = refusal else { return Ok(Ok(seat)) };
    Seat::release(seat).await;
    Ok(Err(refusal))
}

impl Refusal {
    pub fn outcome(self, source: &Source, mut record: Record<'_>) -> Outcome {
        let Self::Wait(wait, turn) = self else {
            let due = record.delivery.due_at.map_or(Due::NOW, Due::At);
            return record.put_back(source, due).into();
        };
        record.delivery.encoded.headers.extend(turn.map(|turn| (TURN.into(), turn.to_string())));
        Outcome { again_in: Some(wait), ..record.put_back(source, Due::After(wait)).into() }
    }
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
