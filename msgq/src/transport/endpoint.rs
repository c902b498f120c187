//! A transport as the application declared it: with its name, serializer and size limit.

use std::sync::{Arc, OnceLock};

use super::inbox::Pending;
use super::writer::Writer;
use super::{
    Action, BackendError, BackendResult, Capabilities, Delivery, Inbox, Io, Outgoing, Replacement, Stats, Transport,
};
use crate::message::stamp::AmqpStamp;
use crate::message::{BoxError, Envelope, Error, Result};
use crate::serializer::{Encoded, Headers, Serializer, StampCodec, Symfony, headers};

/// Whether a message must be stored behind those whose sends were polled earlier, and asked the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    Kept,
    Any,
}

pub(crate) struct Endpoint {
    pub name: Arc<str>,
    pub transport: Arc<dyn Transport>,
    pub capabilities: Capabilities,
    pub serializer: Arc<dyn Serializer>,
    /// Set if its messages are stored in Symfony's format.
    symfony: Option<Arc<Symfony>>,
    /// Where its delayed and transactional messages wait.
    pub outbox: OnceLock<Arc<Self>>,
    inbox: OnceLock<Option<Arc<Inbox>>>,
    max_message_size: usize,
    in_order: Arc<Writer>,
    in_any_order: Arc<Writer>,
    io: Io,
}

impl Endpoint {
    pub fn new(
        name: &str,
        transport: Arc<dyn Transport>,
        (serializer, symfony): (Arc<dyn Serializer>, Option<Arc<Symfony>>),
        max_message_size: usize,
        io: Io,
    ) -> Arc<Self> {
        let (capabilities, in_order) = (transport.capabilities(), Writer::new(&transport, 1));
        let in_any_order = match capabilities.overlapping_sends {
            0 => Arc::clone(&in_order),
            more => Writer::new(&transport, 1 + more),
        };
        Arc::new(Self {
            name: name.into(),
            transport,
            capabilities,
            serializer,
            symfony,
            outbox: OnceLock::new(),
            inbox: OnceLock::new(),
            max_message_size,
            in_order,
            in_any_order,
            io,
        })
    }

    pub fn encode(&self, envelope: &Envelope) -> Result<Encoded> {
        self.try_encode(envelope).map_err(|reason| Error::Encode {
            message: envelope.message_name(),
            transport: Arc::clone(&self.name),
            reason: reason.to_string(),
        })
    }

    fn try_encode(&self, envelope: &Envelope) -> Result<Encoded, BoxError> {
        let mut encoded = self.serializer.encode(envelope)?;
        let (size, limit) = (encoded.body.len(), self.max_message_size);
        if size > limit {
            return Err(format!("it has {size} bytes, and `max_message_size` is {limit}").into());
        }
        if let Some(stamp) = envelope.last::<AmqpStamp>() {
            let routing_key = stamp.routing_key.iter().map(|key| (headers::ROUTING_KEY.into(), key.clone()));
            for (name, value) in stamp.headers.iter().cloned().chain(routing_key) {
                encoded.headers.entry(name).or_insert(value);
            }
        }
        StampCodec::write(envelope, &mut encoded.headers)?;
        StampCodec::check_room(&encoded.headers)?;
        Ok(encoded)
    }

    /// Whether PHP workers may consume it.
    pub fn is_shared(&self) -> bool {
        self.symfony.is_some()
    }

    /// The message as this transport stores it.
    pub fn outbound(&self, mut message: Outgoing) -> Outgoing {
        self.symfony.iter().for_each(|symfony| symfony.to_wire(&mut message.encoded));
        message
    }

    /// Gives messages from this transport msgq's own headers.
    pub fn inbound(&self, deliveries: &mut [Delivery]) {
        deliveries
            .iter_mut()
            .filter(|_| self.symfony.is_some())
            .for_each(|delivery| Symfony::from_wire(&mut delivery.encoded));
    }

    /// Stores one message, in a write shared with concurrent callers.
    pub async fn send(&self, message: Outgoing, order: Order) -> Result<()> {
        let writer = if order == Order::Kept { &self.in_order } else { &self.in_any_order };
        let message = self.outbound(message);
        let result = if self.capabilities.in_process {
            let no_result = || Err(BackendError::unavailable("the transport gave no result"));
            self.transport.send(&[message]).await.pop().unwrap_or_else(no_result)
        } else {
            writer.send(&self.io, message).await
        };
        result.map_err(|source| self.error(source))
    }

    /// The endpoint that holds its messages until they are due, or their transaction commits.
    pub fn holder(&self) -> &Self {
        self.outbox.get().map_or(self, |outbox| outbox)
    }

    /// Addresses a request's reply to this process, and waits for it there.
    pub async fn expect_reply(&self, request: &mut Headers) -> Result<Pending> {
        let no_replies = || Error::Usage(format!("`ask` cannot go through `{}`, which carries no replies", self.name));
        let inbox = self.inbox.get_or_init(|| self.transport.inbox()).as_ref().ok_or_else(no_replies)?;
        let pending = inbox.expect(&self.io).await.map_err(|error| self.error(error))?;
        request.insert(headers::REPLY_TO.into(), inbox.address().into());
        request.insert(headers::CORRELATION_ID.into(), pending.correlation_id.clone());
        Ok(pending)
    }

    /// Its inbox, if it has made a request.
    pub fn inbox(&self) -> Option<&Arc<Inbox>> {
        self.inbox.get()?.as_ref()
    }

    /// Runs one call to the transport on the I/O thread.
    pub async fn call<T, F>(&self, call: impl FnOnce(Arc<dyn Transport>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = BackendResult<T>> + Send + 'static,
    {
        self.io.call(call(Arc::clone(&self.transport))).await.map_err(|source| self.error(source))
    }

    pub async fn stats(&self) -> Result<Stats> {
        self.call(|transport| async move { transport.stats().await }).await
    }

    /// The action that replaces a message claimed here by `message` in `target`, in one commit.
    ///
    /// If there is none, the message comes back: send it first, and then acknowledge the original.
    pub fn replace_with(&self, target: &Self, message: Outgoing) -> Result<Action, Outgoing> {
        let (outbound, is_own) = (|message| target.outbound(message), std::ptr::eq(self, target));
        let target = if is_own {
            None
        } else if self.transport.commits_with(&*target.transport) {
            Some(Arc::clone(&target.transport))
        } else {
            return Err(message);
        };
        Ok(Action::Replace(vec![Replacement { target, message: outbound(message) }]))
    }

    pub fn error(&self, source: BackendError) -> Error {
        Error::Backend { transport: Arc::clone(&self.name), source }
    }
}
