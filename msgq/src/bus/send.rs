//! The step that routes a message to its transports.

use std::borrow::Cow;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::ask::request;
use super::{Bus, Core, Next, Replies, limits, trace, unique};
use crate::flow::Seat;
use crate::flow::unique::Key;
use crate::message::event::MessageSent;
use crate::message::stamp::{DelayStamp, PriorityStamp, ReceivedStamp, SentStamp, TransportNamesStamp};
use crate::message::{Due, Envelope, Error, MAX_DELAY, Result, text};
use crate::serializer::headers;
use crate::transport::{Endpoint, Order, Outgoing};

/// A transport that a message can be routed to.
#[derive(Clone)]
pub(crate) enum Sender {
    /// `sync://`, with its name.
    Sync(Arc<str>),
    Queue(Arc<Endpoint>),
}

impl Sender {
    pub fn name(&self) -> &Arc<str> {
        match self {
            Self::Sync(name) => name,
            Self::Queue(endpoint) => &endpoint.name,
        }
    }

    /// Whether a message sent to these runs no handler in the caller.
    pub fn all_queue(senders: &[Self]) -> bool {
        !senders.is_empty() && senders.iter().all(|sender| matches!(sender, Self::Queue(_)))
    }
}

impl Bus {
    pub(super) fn senders(&self, envelope: &Envelope) -> Result<Cow<'_, [Sender]>> {
        let Some(stamp) = envelope.last::<TransportNamesStamp>() else {
            return Ok(self.core.route(envelope)?.map_or(&[][..], |route| &route.senders).into());
        };
        let known = &self.core.senders;
        let unknown = |name| Error::Usage(text::unknown("transport", name, known.keys().map(|name| &**name)));
        let names: indexmap::IndexSet<_> = stamp.transport_names.iter().collect();
        let named = names.into_iter().map(|name| known.get(name.as_str()).cloned().ok_or_else(|| unknown(name)));
        named.collect()
    }
}

/// The transports to send to, or `None` to handle the message here.
pub(super) fn route<'a>(next: Next<'a>, envelope: &Envelope) -> Result<Option<Cow<'a, [Sender]>>> {
    let (core, chain) = (&next.bus.core, next.bus.chain());
    if envelope.last::<ReceivedStamp>().is_some() {
        return Ok(None);
    }
    let senders = if core.is_bare_test() { Cow::default() } else { next.bus.senders(envelope)? };
    if senders.is_empty() && !chain.allow_no_senders {
        return Err(Error::NoSender { message: envelope.message_name(), bus: Arc::clone(&chain.name) });
    }
    Ok(Some(senders).filter(|senders| !senders.is_empty()))
}

pub(super) async fn send(next: Next<'_>, senders: &[Sender], envelope: &mut Envelope) -> Result<()> {
    if let Some(replies) = next.call.replies {
        return Box::pin(ask(next, replies, senders, envelope)).await;
    }
    // A mistake in the call is found before any transport has the message.
    let prepare = |sender: &Sender| match sender {
        Sender::Sync(_) => Ok(None),
        Sender::Queue(endpoint) => {
            let mut message = outgoing(next, endpoint, envelope)?;
            let key =
                unique::attach(&next.bus.core, endpoint, envelope, senders.len() > 1, &mut message.encoded.headers)?;
            Ok(Some((message, key)))
        }
    };
    let messages: Vec<_> = senders.iter().map(prepare).collect::<Result<_>>()?;

    let mut stored_in = Vec::new();
    for (sender, message) in senders.iter().zip(messages) {
        let result = match (sender, message) {
            (Sender::Queue(endpoint), Some((message, key))) => {
                store(next, endpoint, message, key, envelope).await.map(|()| stored_in.push(Arc::clone(&endpoint.name)))
            }
            _ => Box::pin(handle_here(next, sender.name(), envelope)).await,
        };
        match result {
            Ok(()) => {}
            Err(error) if stored_in.is_empty() => return Err(error),
            Err(error) => return Err(Error::PartlySent { stored_in, source: error.into() }),
        }
    }
    Ok(())
}

async fn ask(next: Next<'_>, replies: &Replies, senders: &[Sender], envelope: &mut Envelope) -> Result<()> {
    // The caller holds a slot of the very worker that would answer, and may hold its last.
    let is_own = |name: &Arc<str>| next.scope.host.as_ref().is_some_and(|host| host.transports.contains(name));
    match senders {
        [Sender::Queue(endpoint)] if next.bus.core.recorder.is_none() && !is_own(&endpoint.name) => {
            request(next, replies, endpoint, outgoing(next, endpoint, envelope)?, envelope).await
        }
        [Sender::Queue(endpoint)] if next.bus.core.recorder.is_none() && envelope.kind.has_limits() => {
            let seat = limits::wait(next, endpoint, envelope).await?;
            let result = handle_here(next, &endpoint.name, envelope).await;
            Seat::release(seat).await;
            result
        }
        [sender] => handle_here(next, sender.name(), envelope).await,
        _ => Err(Error::Usage(format!(
            "`{}` is routed to several transports; choose one for `ask` with `.via`",
            envelope.message_name()
        ))),
    }
}

fn outgoing(next: Next<'_>, endpoint: &Endpoint, envelope: &Envelope) -> Result<Outgoing> {
    let due = envelope.last::<DelayStamp>().map_or(Due::NOW, |stamp| stamp.due);
    let priority = envelope.last::<PriorityStamp>().map_or(0, |stamp| stamp.priority);
    let delay = next.bus.core.clock.wait_for(due);
    let can = endpoint.capabilities;
    // Tests swap in a transport in memory, with no change to the handlers that dispatch to it.
    let is_in_transaction = next.call.staged.is_some() || (!can.in_process && next.scope.transaction().is_some());
    let refusal = match () {
        () if priority > PriorityStamp::MAX => "a priority is from 0 to 9",
        () if priority > 0 && !can.priorities => "it has no priorities; remove `.priority`, or use another transport",
        () if delay > MAX_DELAY => "the longest delay is 100 years",
        () if is_in_transaction
            && !endpoint.holder().capabilities.transactions
            && next.call.replies.is_none()
            && next.bus.core.recorder.is_none() =>
        {
            "it cannot join the transaction; give it an `outbox` in that database, or route the message to a SQL transport there"
        }
        () if next.call.replies.is_some() && due != Due::NOW => "a request cannot be delayed",
        () if next.call.replies.is_some() && unique::is_unique(envelope) => "a request cannot be unique",
        () => {
            let mut encoded = endpoint.encode(envelope)?;
            trace::note_sending(next.span, &endpoint.name, &mut encoded.headers);
            return Ok(Outgoing { encoded, due, priority });
        }
    };
    Err(Error::Usage(format!("cannot send `{}` to `{}`: {refusal}", envelope.message_name(), endpoint.name)))
}

async fn store(
    next: Next<'_>,
    endpoint: &Arc<Endpoint>,
    mut message: Outgoing,
    key: Option<Key>,
    envelope: &mut Envelope,
) -> Result<()> {
    let (sent, joint) = (SentStamp { transport_name: Arc::clone(&endpoint.name) }, next.scope.transaction());
    let staged = next.call.staged.or(joint.as_ref().map(|joint| &joint.staged));
    let staged = staged.filter(|_| endpoint.holder().capabilities.transactions);
    let outbox = endpoint.outbox.get().filter(|_| staged.is_some() || message.due != Due::NOW);
    if outbox.is_some() {
        message.encoded.headers.insert(headers::RELAY_TO.into(), endpoint.name.to_string());
    }
    let key = key.map(|key| (key, next.bus.core.clock.wait_for(message.due)));
    if let Some(staged) = staged {
        // The commit decides, but a handler's dispatch has returned by then.
        if let Some((key, _)) = key.as_ref().filter(|_| next.call.staged.is_none())
            && Box::pin(key.is_taken()).await?
        {
            unique::mark_duplicate(envelope, endpoint);
            return Ok(());
        }
        envelope.add(sent);
        return staged.add(endpoint, message, key, envelope);
    }

    let in_flight = next.call.bytes_in_flight.map(|bytes| (bytes, message.encoded.size()));
    in_flight.inspect(|(bytes, size)| _ = bytes.fetch_add(*size, Ordering::Relaxed));
    let holder = outbox.unwrap_or(endpoint);
    let order = if in_flight.is_some() { Order::Kept } else { Order::Any };
    let is_sent = Key::send(key, pin!(holder.send(message, order))).await;
    in_flight.inspect(|(bytes, size)| _ = bytes.fetch_sub(*size, Ordering::Relaxed));
    if is_sent? {
        envelope.add(sent);
        next.bus.core.note_sent(endpoint, envelope);
    } else {
        unique::mark_duplicate(envelope, endpoint);
    }
    Ok(())
}

impl Core {
    pub fn note_sent(&self, endpoint: &Endpoint, envelope: &Envelope) {
        self.emit(|| MessageSent { envelope: envelope.clone(), transport: Arc::clone(&endpoint.name) });
        if let Some(recorder) = &self.recorder {
            recorder.sent.lock().push((Arc::clone(&endpoint.name), envelope.clone()));
        }
    }
}

/// `sync://` receives the message at once, so middleware runs twice, as it would with a worker.
async fn handle_here(next: Next<'_>, transport: &Arc<str>, envelope: &mut Envelope) -> Result<()> {
    envelope.add(SentStamp { transport_name: Arc::clone(transport) });
    envelope.add(ReceivedStamp::new(Arc::clone(transport)));
    next.restart().run(envelope).await
}
