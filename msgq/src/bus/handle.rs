//! The step that calls a message's handlers.

use std::sync::Arc;

use super::{Next, gather, unique};
use crate::message::stamp::{DelayStamp, HandledStamp, ReceivedStamp, TransportNamesStamp};
use crate::message::{Envelope, Error, Result};

/// Runs each handler that has not yet succeeded. One that fails does not stop the others.
pub(super) async fn handle(next: Next<'_>, envelope: &mut Envelope) -> Result<()> {
    let (core, chain) = (&next.bus.core, next.bus.chain());
    if envelope.last::<ReceivedStamp>().is_none() && core.recorder.is_none() {
        refuse_queue_options(next, envelope)?;
    }
    let handlers = core.route(envelope)?.map_or(&[][..], |route| &route.handlers);
    let (mut has_handler, mut failure) = (false, None);

    for handler in handlers {
        if !handler.accepts(&chain.name, envelope) {
            continue;
        }
        has_handler = true;
        if envelope.all::<HandledStamp>().any(|stamp| stamp.handler_name == handler.name) {
            continue;
        }
        let held_before = next.scope.held_count();
        let outcome = match handler.batch {
            None => handler.call(next.context(envelope)).await,
            Some(size) => Box::pin(gather::handle(next, handler, size, envelope)).await.map(|()| None),
        };
        next.scope.credit(held_before, handler.name);
        match outcome {
            Ok(None) => envelope.stamps.push(handler.handled.clone()),
            Ok(Some(result)) => {
                let result = match next.call.replies {
                    Some(replies) => replies.offer(result),
                    None => Some(result),
                };
                envelope.add(HandledStamp { handler_name: handler.name.into(), result });
            }
            Err(source) => {
                let error = Error::Handler { handler: handler.name, source, others: Vec::new() };
                match &mut failure {
                    Some(Error::Handler { others, .. }) => others.push(error),
                    _ => failure = Some(error),
                }
            }
        }
    }
    if !has_handler && !chain.allow_no_handlers {
        return Err(Error::NoHandler { message: envelope.message_name(), bus: Arc::clone(&chain.name) });
    }
    failure.map_or(Ok(()), Err)
}

/// Handling the message now would ignore what the caller asked for.
fn refuse_queue_options(next: Next<'_>, envelope: &Envelope) -> Result<()> {
    let (message, bus) = (envelope.message_name(), next.bus.name());
    if envelope.last::<TransportNamesStamp>().is_some_and(|stamp| !stamp.transport_names.is_empty()) {
        return Err(Error::Usage(format!("cannot send `{message}`: bus `{bus}` has no `send_message` middleware")));
    }
    let wish = match () {
        () if envelope.last::<DelayStamp>().is_some() => "be delayed",
        () if next.call.staged.is_some() => "join a transaction",
        () if unique::is_unique(envelope) => "be unique",
        () if envelope.kind.has_limits() => "wait for its limits",
        () => return Ok(()),
    };
    Err(Error::Usage(format!(
        "`{message}` has no route, so it is handled at once and cannot {wish}; add it under `routing`"
    )))
}
