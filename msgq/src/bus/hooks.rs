//! The application's middleware and event listeners, with their types erased.

use std::any::{Any, TypeId};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{Core, Next, Services};
use crate::message::event::Event;
use crate::message::{Envelope, Error, HandlerError, HandlerResult, Result};

pub type MiddlewareFn =
    Box<dyn for<'a> Fn(&'a mut Envelope, Next<'a>, &'a Services) -> BoxFuture<'a, Result<()>> + Send + Sync>;

#[doc(hidden)]
pub fn middleware<F>(function: F) -> MiddlewareFn
where
    F: for<'a> Fn(&'a mut Envelope, Next<'a>, &'a Services) -> BoxFuture<'a, Result<()>> + Send + Sync + 'static,
{
    Box::new(function)
}

#[doc(hidden)]
#[diagnostic::on_unimplemented(message = "a middleware cannot return `{Self}`", note = "return `msgq::Result<()>`")]
pub trait MiddlewareResult {
    fn into_result(self) -> Result<()>;
}

#[diagnostic::do_not_recommend]
impl<E: Into<Error>> MiddlewareResult for Result<(), E> {
    fn into_result(self) -> Result<()> {
        self.map_err(Into::into)
    }
}

type ListenerFn<E> = Box<dyn Fn(&E, &Services) -> HandlerResult + Send + Sync>;

pub struct Listener {
    event: TypeId,
    function: ListenerFn<dyn Any>,
}

#[doc(hidden)]
pub fn listener<E: Event>(function: ListenerFn<E>) -> Listener {
    let function = move |event: &dyn Any, services: &Services| {
        event.downcast_ref().map_or(Ok(()), |event| function(event, services))
    };
    Listener { event: TypeId::of::<E>(), function: Box::new(function) }
}

/// Each listener with its name.
pub(crate) type Listeners = Vec<(&'static str, Listener)>;

impl Core {
    /// For events of the I/O thread, where a listener that blocks would stop the renewal of leases.
    pub async fn aside(self: &Arc<Self>, emit: impl FnOnce(&Self) + Send + 'static) {
        if self.listeners.is_empty() {
            return emit(self);
        }
        let core = Arc::clone(self);
        _ = tokio::task::spawn_blocking(move || emit(&core)).await;
    }

    /// Builds the event only if something listens to it.
    pub fn emit<E: Event>(&self, event: impl FnOnce() -> E) {
        let mut listeners =
            self.listeners.iter().filter(|(_, listener)| listener.event == TypeId::of::<E>()).peekable();
        if listeners.peek().is_none() {
            return;
        }
        let event = event();
        for (name, listener) in listeners {
            let outcome = catch_unwind(AssertUnwindSafe(|| (listener.function)(&event, &self.services)));
            if let Err(error) = outcome.map_err(HandlerError::from_panic).flatten() {
                tracing::error!(listener = name, %error, "an event listener failed");
            }
        }
    }
}
