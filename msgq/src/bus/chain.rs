//! The path of one envelope through one bus.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use futures_util::FutureExt;
use tracing::{Instrument, Span};

use super::ask::Replies;
use super::gather::Entrance;
use super::{Bus, Context, MiddlewareFn, Scope, Sender, Shutdown, Staged, handle, send, trace, transaction};
use crate::message::stamp::{BusNameStamp, CorrelationStamp, DispatchAfterCurrentBusStamp};
use crate::message::{Envelope, Error, HandlerError, Result};
use crate::transport::TransactionSource;

#[derive(Clone)]
pub(crate) enum Step {
    Custom(&'static str, Arc<MiddlewareFn>),
    Validate,
    Transaction(Arc<dyn TransactionSource>),
    Send,
    Handle,
}

impl Step {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Custom(name, _) => name,
            Self::Validate => "validation",
            Self::Transaction(_) => "doctrine_transaction",
            Self::Send => "send_message",
            Self::Handle => "handle_message",
        }
    }
}

/// The worker in which a dispatch runs.
#[derive(Default)]
pub(crate) struct Host {
    pub shutdown: Shutdown,
    /// What it consumes.
    pub transports: Arc<[Arc<str>]>,
    /// Without it, a batch has one message.
    pub batches: Option<Entrance>,
}

/// What the caller of a dispatch asks of the steps, beyond the envelope's stamps.
#[derive(Clone, Copy, Default)]
pub(crate) struct Call<'a> {
    /// Set by a worker.
    pub host: Option<&'a Arc<Host>>,
    /// Set for a message that was held until a worker's dispatch had ended.
    pub held_in: Option<&'a Arc<Host>>,
    /// Set by `ask`.
    pub replies: Option<&'a Replies>,
    /// Set by `dispatch_all`.
    pub bytes_in_flight: Option<&'a AtomicUsize>,
    /// Set by `in_transaction`.
    pub staged: Option<&'a Staged>,
}

/// The rest of a bus's middleware, ending in the transports or the handlers.
///
/// ```
/// use msgq::prelude::*;
///
/// #[middleware("audit")]
/// async fn audit(envelope: &mut Envelope, next: msgq::Next<'_>) -> msgq::Result<()> {
///     let result = next.run(envelope).await;
///     println!("{} succeeded: {}", envelope.message_name(), result.is_ok());
///     result
/// }
/// ```
#[must_use = "the message goes no further unless `run` is awaited"]
#[derive(Clone, Copy)]
pub struct Next<'a> {
    pub(super) bus: &'a Bus,
    pub(super) scope: &'a Arc<Scope>,
    pub(super) call: Call<'a>,
    /// The span of the dispatch. A worker's has none.
    pub(super) span: &'a Span,
    steps: &'a [Step],
}

impl<'a> Next<'a> {
    /// Passes the envelope on.
    pub async fn run(mut self, envelope: &mut Envelope) -> Result<()> {
        while let Some((step, rest)) = self.steps.split_first() {
            self.steps = rest;
            match step {
                Step::Custom(_, middleware) => return middleware(envelope, self, &self.bus.core.services).await,
                Step::Validate => validate(envelope)?,
                Step::Transaction(source) => return transaction::run(source, self, envelope).await,
                Step::Send => {
                    if let Some(senders) = send::route(self, envelope)? {
                        return Box::pin(send::send(self, &senders, envelope)).await;
                    }
                }
                Step::Handle => handle::handle(self, envelope).await?,
            }
        }
        Ok(())
    }

    /// Whether the rest of the chain will store the message, and run no handler.
    pub(super) fn only_queues(self, envelope: &Envelope) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Send))
            && self.bus.senders(envelope).is_ok_and(|senders| Sender::all_queue(&senders))
    }

    /// The whole chain again, for `sync://`.
    pub(super) fn restart(self) -> Self {
        Self { steps: &self.bus.chain().steps, ..self }
    }

    pub(super) fn context(self, envelope: &'a Envelope) -> Context<'a> {
        Context { envelope, bus: self.bus, scope: self.scope }
    }
}

fn validate(envelope: &Envelope) -> Result<()> {
    let checked = envelope.kind.validate.map_or(Ok(()), |validate| validate(envelope.any_message()));
    checked.map_err(|error| Error::Invalid { message: envelope.message_name(), source: error })
}

impl Bus {
    /// Dispatches an envelope, in the caller's process or in a worker.
    pub(crate) async fn run(&self, envelope: &mut Envelope, call: Call<'_>) -> Result<()> {
        let is_received = call.host.is_some();
        let parent = if is_received { None } else { Scope::current(self) };
        if let Some(parent) = &parent {
            if envelope.last::<CorrelationStamp>().is_none() {
                envelope.add(CorrelationStamp { id: parent.correlation_id });
            }
            // The caller's transaction may be gone by then, and its commit holds the message back anyway.
            let waits = envelope.last::<DispatchAfterCurrentBusStamp>().is_some() && call.staged.is_none();
            if waits && parent.hold(self, envelope) {
                return Ok(());
            }
        }
        if envelope.last::<BusNameStamp>().is_none() {
            envelope.stamps.push(self.chain().stamp.clone());
        }
        if let Some(recorder) = self.core.recorder.as_ref().filter(|_| !is_received) {
            recorder.dispatched.lock().push(envelope.clone());
        }

        let scope = Scope::new(envelope.correlation_id(), call.host.or(call.held_in), parent.as_deref());
        let span = if is_received { Span::none() } else { trace::dispatching(envelope) };
        let next = Next { bus: self, scope: &scope, call, span: &span, steps: &self.chain().steps };
        let ended = {
            // Pinned here, it is not copied into each wrapper.
            let run = pin!(next.run(envelope));
            AssertUnwindSafe(scope.enter(run)).catch_unwind().instrument(span.clone()).await
        };
        let result = ended.unwrap_or_else(|panic| Err(HandlerError::from_panic(panic).into()));
        trace::note_end(&span, result.is_err());
        match scope.close() {
            held if held.is_empty() => result,
            held => Box::pin(scope.release(held, parent.as_deref(), envelope, is_received, result)).await,
        }
    }
}
