//! Dispatch: routing, middleware and calling handlers.

mod after_current;
mod ask;
mod batch;
mod bulk;
mod chain;
mod context;
mod dispatch;
mod follow_up;
mod gather;
mod handle;
mod handler;
mod hooks;
pub(crate) mod limits;
mod send;
mod staged;
pub(crate) mod trace;
mod transaction;
pub(crate) mod unique;

use std::any::TypeId;
use std::fmt;
use std::sync::Arc;

pub(crate) use after_current::Scope;
pub use ask::Ask;
#[cfg(feature = "cli")]
pub(crate) use ask::DEFAULT_TIMEOUT;
pub(crate) use ask::{Replies, reply};
pub use batch::{Batch, Item};
pub use bulk::Many;
pub use chain::Next;
pub(crate) use chain::{Call, Host, Step};
pub use context::{Argument, Context, Inject, Needs, Shutdown, TaskArgument};
pub(crate) use context::{Service, Services};
pub use dispatch::Dispatch;
pub use gather::BatchSize;
pub(crate) use gather::Gatherer;
pub(crate) use handler::Handler;
pub use handler::{HandlerFn, blocking_handler, handler, outcome};
pub(crate) use hooks::Listeners;
pub use hooks::{Listener, MiddlewareFn, MiddlewareResult, listener, middleware};
use rustc_hash::FxHashMap;
pub(crate) use send::Sender;
pub use staged::InTransaction;
use staged::Staged;
use transaction::Joint;
pub(crate) use transaction::NEEDS_MIDDLEWARE;
pub use transaction::{Connection, Transaction};

use crate::flow::{RateLimiter, Stores};
use crate::message::{Clock, Envelope, Error, Message, MessageType, Result, StampSlot, text};
use crate::serializer::StampCodec;

/// Dispatches messages. Get one from [`Messenger::bus`](crate::Messenger::bus), or take one as a handler's argument.
#[derive(Clone)]
pub struct Bus {
    pub(crate) core: Arc<Core>,
    index: usize,
    /// The dispatch that a handler got this bus from, which a spawned task would not otherwise know.
    scope: Option<Arc<Scope>>,
}

/// Everything that dispatch needs, resolved at startup.
pub(crate) struct Core {
    pub buses: Vec<Chain>,
    pub default_bus: usize,
    /// The application's own, by name.
    pub messages: Vec<&'static MessageType>,
    pub stamps: StampCodec,
    pub routes: FxHashMap<TypeId, Route>,
    pub senders: FxHashMap<Arc<str>, Sender>,
    pub services: Services,
    pub listeners: Listeners,
    pub clock: Clock,
    pub stores: Stores,
    /// Set under `TestMessenger`, where an unrouted message is handled at once whatever its options.
    pub recorder: Option<Recorder>,
}

/// One named bus.
pub(crate) struct Chain {
    pub name: Arc<str>,
    /// Its `BusNameStamp`, shared by every envelope.
    pub stamp: StampSlot,
    pub steps: Vec<Step>,
    pub allow_no_handlers: bool,
    pub allow_no_senders: bool,
}

/// Where one type of message goes.
#[derive(Default)]
pub(crate) struct Route {
    pub senders: Vec<Sender>,
    /// In the order to run them.
    pub handlers: Vec<Handler>,
    /// The one that its type names.
    pub limiter: Option<RateLimiter>,
    /// An attribute names a bus or transport that the file lacks, so the message cannot be dispatched.
    pub fault: Option<String>,
}

/// What `TestMessenger` has seen.
#[derive(Default)]
pub(crate) struct Recorder {
    /// The test has no file, so any name stands for its one bus, and nothing is routed.
    pub is_bare: bool,
    pub dispatched: parking_lot::Mutex<Vec<Envelope>>,
    pub sent: parking_lot::Mutex<Vec<(Arc<str>, Envelope)>>,
}

impl Core {
    /// Whether any bus recognises a redelivery by the message's id.
    pub fn relies_on_ids(&self) -> bool {
        self.buses.iter().flat_map(|chain| &chain.steps).any(|step| matches!(step, Step::Transaction(_)))
    }

    /// The names of the handled types that have a batch handler, or of those that have none.
    pub fn handled_types(&self, is_batched: bool) -> impl Iterator<Item = &'static str> {
        let routes = self.routes.values().map(|route| &route.handlers);
        let chosen =
            routes.filter(move |handlers| handlers.iter().any(|handler| handler.batch.is_some()) == is_batched);
        chosen.filter_map(|handlers| Some(handlers.first()?.needs.message?.stored.name))
    }

    pub fn route(&self, envelope: &Envelope) -> Result<Option<&Route>> {
        match self.routes.get(&envelope.kind.stored.id) {
            Some(Route { fault: Some(fault), .. }) => Err(Error::Config(fault.clone())),
            route => Ok(route),
        }
    }

    pub fn is_bare_test(&self) -> bool {
        self.recorder.as_ref().is_some_and(|recorder| recorder.is_bare)
    }
}

impl Bus {
    pub(crate) fn default_of(core: &Arc<Core>) -> Self {
        Self { core: Arc::clone(core), index: core.default_bus, scope: None }
    }

    pub(crate) fn find(core: &Arc<Core>, name: &str) -> Result<Self> {
        let names = core.buses.iter().map(|chain| &*chain.name);
        let index = names.clone().position(|known| known == name);
        let index = index
            .or(core.is_bare_test().then_some(0))
            .ok_or_else(|| Error::Config(text::unknown("bus", name, names)))?;
        Ok(Self { index, ..Self::default_of(core) })
    }

    /// The bus's name in `messenger.yaml`.
    pub fn name(&self) -> &str {
        &self.chain().name
    }

    /// Another of the application's buses.
    pub fn named(&self, name: &str) -> Result<Self> {
        Ok(Self { scope: self.scope.clone(), ..Self::find(&self.core, name)? })
    }

    /// Sends a message or an [`Envelope`] to its transports, or handles it at once if it has no route.
    ///
    /// Awaiting the call gives the final envelope. `Ok` means that every transport has stored the
    /// message, or that every handler has succeeded.
    pub fn dispatch(&self, message: impl Into<Envelope>) -> Dispatch {
        Dispatch::new(self, message.into())
    }

    /// Dispatches many messages with few writes, in bounded memory. Awaiting the call gives their count.
    ///
    /// It stops at the first failure, with [`Error::Bulk`].
    pub fn dispatch_all<'a, I>(&self, messages: I) -> Dispatch<Many<'a>>
    where
        I: IntoIterator<Item: Into<Envelope> + 'a, IntoIter: Send + 'a>,
    {
        Dispatch::new(self, Many(Box::new(messages.into_iter().map(Into::into))))
    }

    /// Dispatches a message, and returns what its handler returned.
    pub fn ask<M: Message>(&self, message: M) -> Ask<M> {
        Ask::new(self.dispatch(message))
    }

    pub(crate) fn chain(&self) -> &Chain {
        &self.core.buses[self.index]
    }
}

impl fmt::Debug for Bus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Bus").field(&self.name()).finish()
    }
}
