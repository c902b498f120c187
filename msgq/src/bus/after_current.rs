//! What a nested dispatch knows of the one around it, and the messages held until that one ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::{Bus, Call, Host, Joint};
use crate::message::stamp::{DispatchAfterCurrentBusStamp, HandledStamp};
use crate::message::{Envelope, HandlerError, MessageId, Result};

tokio::task_local! {
    static CURRENT: Arc<Scope>;
}

/// One running dispatch.
pub(crate) struct Scope {
    pub correlation_id: MessageId,
    pub host: Option<Arc<Host>>,
    /// `None` once the dispatch has ended.
    held: Mutex<Option<Vec<Held>>>,
    is_outermost: bool,
    transaction: Mutex<Option<Arc<Joint>>>,
    /// A transaction has committed, and no retry could bring back all that it left held.
    pub(super) is_final: AtomicBool,
}

pub(super) struct Held {
    bus: Bus,
    envelope: Envelope,
    /// The handler that dispatched it, once that handler has returned.
    handler: Option<&'static str>,
}

impl Scope {
    pub(super) fn new(correlation_id: MessageId, host: Option<&Arc<Host>>, parent: Option<&Self>) -> Arc<Self> {
        Arc::new(Self {
            correlation_id,
            host: host.or(parent.and_then(|parent| parent.host.as_ref())).cloned(),
            held: Mutex::new(Some(Vec::new())),
            is_outermost: parent.is_none(),
            transaction: Mutex::new(parent.and_then(Self::transaction)),
            is_final: AtomicBool::new(false),
        })
    }

    /// The transaction that a middleware has open round this dispatch.
    pub(super) fn transaction(&self) -> Option<Arc<Joint>> {
        self.transaction.lock().clone()
    }

    /// Returns the one that it replaces.
    pub(super) fn set_transaction(&self, joint: Option<Arc<Joint>>) -> Option<Arc<Joint>> {
        std::mem::replace(&mut self.transaction.lock(), joint)
    }

    /// The dispatch inside which `bus` is being used.
    pub(super) fn current(bus: &Bus) -> Option<Arc<Self>> {
        let given = || bus.scope.clone().filter(|scope| scope.held.lock().is_some());
        CURRENT.try_with(Arc::clone).ok().or_else(given)
    }

    pub(super) fn enter<F: Future>(self: &Arc<Self>, future: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(Arc::clone(self), future)
    }

    pub(super) fn enter_blocking<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(Arc::clone(self), work)
    }

    /// Keeps a message for later, and tells whether the dispatch was still running to take it.
    pub(super) fn hold(&self, bus: &Bus, envelope: &Envelope) -> bool {
        let mut held = Held { bus: Bus { scope: None, ..bus.clone() }, envelope: envelope.clone(), handler: None };
        held.envelope.remove::<DispatchAfterCurrentBusStamp>();
        self.held.lock().as_mut().map(|all| all.push(held)).is_some()
    }

    pub(super) fn held(&self) -> Vec<(Bus, Envelope)> {
        self.held.lock().iter().flatten().map(|held| (held.bus.clone(), held.envelope.clone())).collect()
    }

    pub(super) fn held_count(&self) -> usize {
        self.held.lock().as_ref().map_or(0, Vec::len)
    }

    /// Marks the messages held from position `first` on as a handler's.
    pub(super) fn credit(&self, first: usize, handler: &'static str) {
        self.held.lock().iter_mut().flatten().skip(first).for_each(|held| held.handler = Some(handler));
    }

    /// Takes the held messages that `wanted` chooses, unless an outer dispatch has yet to succeed.
    pub(super) fn take_held(&self, wanted: impl Fn(&Bus, &mut Envelope) -> bool) -> Vec<(Bus, Envelope)> {
        let mut held = self.held.lock();
        let taken = held
            .iter_mut()
            .flat_map(|held| held.extract_if(.., |held| self.is_outermost && wanted(&held.bus, &mut held.envelope)));
        taken.map(|held| (held.bus, held.envelope)).collect()
    }

    pub(super) fn close(&self) -> Vec<Held> {
        self.held.lock().take().unwrap_or_default()
    }

    /// Passes held messages outward, or dispatches them if this was the outermost dispatch.
    ///
    /// A retry skips the handlers that succeeded. So in a worker their messages go out even though
    /// another handler failed, and a handler whose message cannot go out is made to run again.
    pub(super) async fn release(
        &self,
        mut held: Vec<Held>,
        parent: Option<&Self>,
        envelope: &mut Envelope,
        is_received: bool,
        mut result: Result<()>,
    ) -> Result<()> {
        let is_by = |held: Option<&'static str>, stamp: &HandledStamp| held == Some(&*stamp.handler_name);
        if result.is_err() {
            held.retain(|held| is_received && envelope.all().any(|stamp| is_by(held.handler, stamp)));
        }
        if let Some(parent) = parent
            && let Some(outer) = parent.held.lock().as_mut()
        {
            outer.extend(held.into_iter().map(|held| Held { handler: None, ..held }));
            return result;
        }
        for Held { bus, envelope: mut next, handler } in held {
            if let Err(error) = bus.run(&mut next, Call { held_in: self.host.as_ref(), ..Call::default() }).await {
                envelope.retain(|stamp| !is_by(handler, stamp));
                let is_final = is_received && self.is_final.load(Ordering::Relaxed);
                result = result.and(Err(if is_final { HandlerError::unrecoverable(error).into() } else { error }));
            }
        }
        result
    }
}
