//! Takes what a message's concurrency and rate limits ask for before it runs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::{Core, Next};
use crate::flow::{Permit, RateLimiter, Seat, Slots};
use crate::message::{Envelope, Error, HandlerError, Result};
use crate::store::{NO_STORE, digest};
use crate::transport::Endpoint;

pub(crate) enum Refusal {
    /// Its key is at a limit. A rate limit gives it a turn.
    Wait(Duration, Option<i64>),
    /// Another worker has used up the transport's limit since the claim.
    Overtaken,
}

/// The limits of one key come first, so that a message which they refuse uses nothing that all keys share.
///
/// `own` is the limiter of the transport, and `turn` what an earlier refusal gave the message.
pub(crate) async fn take(
    core: &Core,
    endpoint: &Endpoint,
    mut own: Option<&RateLimiter>,
    envelope: &Envelope,
    turn: Option<i64>,
) -> Result<Result<Option<Seat>, Refusal>> {
    let needs_store = || Error::Config(format!("a limited message {NO_STORE}"));
    let (store, mut seat, mut refusal) = (core.stores.for_limits(endpoint).ok_or_else(needs_store)?, None, None);
    let key = |key: Option<fn(&dyn std::any::Any) -> String>| {
        let key = catch_unwind(AssertUnwindSafe(|| key.map(|key| key(envelope.any_message())).unwrap_or_default()));
        key.map_err(HandlerError::from_panic)
    };
    if let Some((limit, scope, of)) = envelope.kind.concurrency {
        let slots = Slots {
            store: store.clone(),
            entry: format!("slots/{}", digest(&[scope.unwrap_or(envelope.message_name()), &key(of)?])),
        };
        match slots.take(limit, endpoint.capabilities.lease).await? {
            Ok(taken) => seat = Some(taken),
            Err(wait) => return Ok(Err(Refusal::Wait(wait, None))),
        }
    }
    let limiter = core.route(envelope)?.and_then(|route| route.limiter.as_ref());
    if let Some((limiter, (_, of))) = limiter.zip(envelope.kind.rate_limiter) {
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

/// For a request that is answered in its caller's slot, and so has no queue to wait in.
pub(super) async fn wait(next: Next<'_>, endpoint: &Endpoint, envelope: &Envelope) -> Result<Option<Seat>> {
    let (core, mut turn) = (&next.bus.core, None);
    if next.scope.transaction().zip(core.stores.shared.as_ref()).is_some_and(|(joint, store)| joint.locks_out(store)) {
        return Err(Error::Usage(format!(
            "cannot check the limits of `{}` while a transaction locks the store; set `store` to another database",
            envelope.message_name()
        )));
    }
    loop {
        match take(core, endpoint, None, envelope, turn).await? {
            Ok(seat) => return Ok(seat),
            Err(Refusal::Wait(time, given)) => {
                turn = given.or(turn);
                tokio::time::sleep(time).await;
            }
            Err(Refusal::Overtaken) => {}
        }
    }
}
