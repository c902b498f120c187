//! A dispatch that returns its handler's result, from this process or from a worker.

use std::any::TypeId;
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::{Call, Dispatch, Next};
use crate::message::{BackendError, Envelope, Error, Message, MessageType, Result, Shared, Stamp, text};
use crate::serializer::{Encoded, Headers, headers};
use crate::transport::{Endpoint, Order, Outgoing};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// A request that has not begun. Set its options, then await it for the reply.
#[must_use = "nothing is dispatched until this is awaited"]
pub struct Ask<M> {
    dispatch: Dispatch,
    timeout: Duration,
    message: PhantomData<fn(M)>,
}

/// Gathers the handlers' results that have the type of a message's reply.
pub(crate) struct Replies {
    kind: &'static MessageType,
    timeout: Duration,
    given: Mutex<Vec<Shared>>,
}

impl Replies {
    pub fn new(kind: &'static MessageType) -> Self {
        Self { kind, timeout: DEFAULT_TIMEOUT, given: Mutex::default() }
    }

    /// Takes the result if it is a reply, and otherwise gives it back.
    pub(super) fn offer(&self, result: Shared) -> Option<Shared> {
        if (*result).type_id() != (self.kind.reply)().id {
            return Some(result);
        }
        self.given.lock().push(result);
        None
    }

    fn into_one(self) -> Result<Shared> {
        let (reply, mut given) = ((self.kind.reply)(), self.given.into_inner());
        // `()` is never recorded, and any number of handlers may return it.
        if reply.id == TypeId::of::<()>() {
            return Ok(Arc::new(()));
        }
        let count = given.len();
        given.pop().filter(|_| count == 1).ok_or_else(|| {
            let (message, reply) = (self.kind.stored.name, reply.name);
            Error::Usage(format!("`ask` needs one handler of `{message}` that returns `{reply}`, and {count} did"))
        })
    }

    /// The reply as plain JSON.
    pub fn into_json(self) -> Result<Vec<u8>> {
        let codec = self.codec()?;
        (codec.encode)(&*self.into_one()?).map(String::into_bytes).map_err(Error::other)
    }

    fn codec(&self) -> Result<crate::message::JsonCodec> {
        let reply = (self.kind.reply)();
        reply.json.ok_or_else(|| Error::Usage(format!("`{}` needs serde's derives to be sent as a reply", reply.name)))
    }
}

impl Dispatch {
    pub(crate) async fn ask(self, timeout: Duration) -> Result<Replies> {
        let replies = Replies { timeout, ..Replies::new(self.payload.kind) };
        let call = Call { replies: Some(&replies), ..Call::default() };
        tokio::time::timeout(timeout, pin!(self.run(call))).await.map_err(|_| Error::Timeout(timeout))??;
        Ok(replies)
    }
}

/// Sends a request, and waits for its reply.
pub(super) async fn request(
    next: Next<'_>,
    replies: &Replies,
    endpoint: &Endpoint,
    mut message: Outgoing,
    envelope: &Envelope,
) -> Result<()> {
    let (codec, mut pending) = (replies.codec()?, endpoint.expect_reply(&mut message.encoded.headers).await?);
    let expires_at = next.bus.core.clock.after(replies.timeout).as_millisecond();
    message.encoded.headers.insert(headers::EXPIRES_AT.into(), expires_at.to_string());
    endpoint.send(message, Order::Any).await?;
    next.bus.core.note_sent(endpoint, envelope);

    let reply = (&mut pending.reply).await.map_err(|why| endpoint.error(BackendError::unavailable(why)))?;
    let remote = |text| Error::Remote { transport: Arc::clone(&endpoint.name), text };
    if let Some(error) = reply.headers.get(headers::ERROR) {
        return Err(remote(error.clone()));
    }
    let unreadable =
        |error| remote(format!("the reply is not a `{}`: {}", (replies.kind.reply)().name, text::json_error(&error)));
    replies.offer((codec.decode)(&reply.body).map_err(unreadable)?);
    Ok(())
}

/// What a worker sends back for a request.
pub(crate) fn reply(correlation_id: &str, outcome: Result<Vec<u8>, String>) -> Encoded {
    let mut headers = Headers::from([(headers::CORRELATION_ID.into(), correlation_id.into())]);
    let body = outcome.unwrap_or_else(|error| {
        let body = serde_json::json!({ "error": error }).to_string().into_bytes();
        headers.insert(headers::ERROR.into(), error);
        body
    });
    Encoded { body, headers }
}

impl<M: Message> Ask<M> {
    pub(super) fn new(dispatch: Dispatch) -> Self {
        Self { dispatch, timeout: DEFAULT_TIMEOUT, message: PhantomData }
    }

    /// How long to wait for the reply. The default is 30 seconds. A request that no worker has begun by then is never run.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// See [`Dispatch::with`].
    pub fn with(self, stamp: impl Stamp) -> Self {
        Self { dispatch: self.dispatch.with(stamp), ..self }
    }

    /// See [`Dispatch::priority`].
    pub fn priority(self, priority: u8) -> Self {
        Self { dispatch: self.dispatch.priority(priority), ..self }
    }

    /// See [`Dispatch::via`].
    pub fn via(self, transport: impl Into<String>) -> Self {
        Self { dispatch: self.dispatch.via(transport), ..self }
    }
}

impl<M: Message> IntoFuture for Ask<M> {
    type Output = Result<M::Reply>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let reply = self.dispatch.ask(self.timeout).await?.into_one()?;
            reply
                .downcast()
                .ok()
                .and_then(Arc::into_inner)
                .ok_or_else(|| Error::Usage("a middleware changed the message's type".into()))
        })
    }
}
