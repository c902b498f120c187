//! Mistakes that need not stop a process that only dispatches. `lint` reports them all, and a worker
//! refuses to start for those that touch its transports.

use std::any::TypeId;
use std::sync::Arc;

use super::Application;
use super::routing::Routes;
use super::transports::Transports;
use crate::bus::{Chain, Handler, NEEDS_MIDDLEWARE, Needs, Route, Sender, Service, Services, Step};
use crate::config::Declared;
use crate::message::{Error, MessageType, Result, text};
use crate::registry::HookEntry;
use crate::scheduler::{Task, Tick};
use crate::store::NO_STORE;
use crate::worker::Engine;

pub(crate) struct Problem {
    pub text: String,
    /// It may be meant, so it stops nothing.
    pub is_warning: bool,
    /// The transports whose workers it touches, or `None` for all.
    transports: Option<Vec<Arc<str>>>,
}

pub(super) struct Checks<'a> {
    services: &'a Services,
    problems: Vec<Problem>,
}

impl<'a> Checks<'a> {
    pub fn new(services: &'a Services) -> Self {
        Self { services, problems: Vec::new() }
    }

    /// Binds a middleware or listener, and notes the services that it lacks.
    pub fn bind<T>(&mut self, what: &str, entry: &HookEntry<T>) -> T {
        let mut needs = Needs::default();
        let bound = (entry.bind)(&mut needs);
        self.services(&format!("{what} `{}` at {}", entry.name, entry.location), &needs.services, None);
        bound
    }

    pub fn finish(
        mut self,
        declared: &[Declared],
        routes: &Routes,
        messages: &[&MessageType],
        tasks: &[Arc<Task>],
        transports: &Transports,
        buses: &[Chain],
    ) -> Vec<Problem> {
        for (message, route) in messages.iter().filter_map(|message| Some((message, routes.get(&message.stored.id)?))) {
            self.route(message, route, &arrivals(message, route, declared, tasks), transports, buses);
        }
        for task in routes.get(&TypeId::of::<Tick>()).iter().flat_map(|route| &route.handlers) {
            let what = format!("task `{}` at {}", task.name, task.location);
            let transport =
                |task: &Arc<Task>| task.definition.transport.clone().unwrap_or_else(|| task.transport_name()).into();
            let runs_for: Vec<_> = tasks.iter().filter(|own| own.name() == task.name).map(transport).collect();
            self.needs(&what, task, &runs_for, buses);
        }
        self.shared_queues(transports);
        self.problems
    }

    fn route(
        &mut self,
        message: &MessageType,
        route: &Route,
        arrives_from: &[Arc<str>],
        transports: &Transports,
        buses: &[Chain],
    ) {
        let routed_to: Vec<_> = route.senders.iter().map(Sender::name).cloned().collect();
        if let Some(fault) = &route.fault {
            self.note(fault.clone(), false, Some(&routed_to));
        }
        if route.handlers.is_empty() && !routed_to.is_empty() {
            let (name, routes) = (message.stored.name, text::list(&routed_to));
            let text = format!("`{name}` is routed to {routes}, but has no handler; {}", text::UNLINKED_HINT);
            self.note(text, buses.iter().any(|bus| bus.allow_no_handlers), Some(&routed_to));
        }
        for handler @ Handler { name, location, from_transport, .. } in &route.handlers {
            let what = format!("handler `{name}` at {location}");
            let runs_for = if from_transport.is_some() { from_transport.as_slice() } else { arrives_from };
            self.needs(&what, handler, runs_for, buses);
            let is_known = |name: &Arc<str>| {
                transports.senders.contains_key(name)
                    || transports
                        .sources
                        .iter()
                        .any(|source| source.schedule.is_some() && source.endpoint.name == *name)
            };
            if let Some(from) = from_transport.as_ref().filter(|from| !is_known(from)) {
                let unknown = text::unknown("transport", from, transports.senders.keys().map(|name| &**name));
                self.note(format!("{what}: {unknown}"), false, Some(arrives_from));
            }
        }
    }

    pub fn left_to_php(&mut self, key: &str) {
        self.note(format!("`{key}` matches no message here, and is left to the PHP side"), true, Some(&[]));
    }

    fn shared_queues(&mut self, transports: &Transports) {
        let declared =
            transports.sources.iter().enumerate().filter(|(_, source)| transports.senders.contains_key(source.name()));
        for (position, source) in declared {
            let mut earlier = transports.sources[..position].iter();
            if let Some(twin) =
                earlier.find(|other| other.endpoint.transport.is_same_queue(&*source.endpoint.transport))
            {
                let (first, second) = (twin.name(), source.name());
                let text = format!(
                    "`{first}` and `{second}` are one queue, so each gets the other's messages; give one its own `queue_name`"
                );
                self.note(text, true, Some(&[first.into(), second.into()]));
            }
        }
    }

    fn needs(&mut self, what: &str, handler: &Handler, transports: &[Arc<str>], buses: &[Chain]) {
        self.services(what, &handler.needs.services, Some(transports));
        let mut steps =
            buses.iter().filter(|bus| handler.bus.is_none_or(|own| *own == *bus.name)).flat_map(|bus| &bus.steps);
        if handler.batch.is_some() && steps.clone().any(|step| matches!(step, Step::Transaction(_))) {
            let why =
                "takes a batch, but `doctrine_transaction` is for one message; give it a `bus` without that middleware";
            self.note(format!("{what} {why}"), false, Some(transports));
        }
        if let Some(wanted) = handler.needs.connection
            && !steps.any(|step| matches!(step, Step::Transaction(source) if source.connection_type() == wanted))
        {
            self.note(format!("{what} {NEEDS_MIDDLEWARE}"), false, Some(transports));
        }
    }

    fn services(&mut self, what: &str, needs: &[Service], transports: Option<&[Arc<str>]>) {
        for why in needs.iter().filter_map(|&service| self.services.check(service).err()) {
            self.note(format!("{what} {why}"), false, transports);
        }
    }

    fn note(&mut self, text: String, is_warning: bool, transports: Option<&[Arc<str>]>) {
        self.problems.push(Problem { text, is_warning, transports: transports.map(<[_]>::to_vec) });
    }
}

/// The transports that a message reaches: by its route, as their `message_type`, or from a schedule.
fn arrivals(message: &MessageType, route: &Route, declared: &[Declared], tasks: &[Arc<Task>]) -> Vec<Arc<str>> {
    let reads_it = |declared: &&Declared| {
        declared.message_type.as_ref().is_some_and(|wanted| message.names().any(|name| name == wanted.value))
    };
    let sent_to = |task: &Arc<Task>| {
        task.message.filter(|kind| kind.stored.id == message.stored.id)?;
        task.definition.transport.clone().or_else(|| route.senders.is_empty().then(|| task.transport_name()))
    };
    let others =
        declared.iter().filter(reads_it).map(|declared| declared.name.clone()).chain(tasks.iter().filter_map(sent_to));
    route.senders.iter().map(Sender::name).cloned().chain(others.map(Into::into)).collect()
}

/// Finds the tasks that could not be sent, and whatever needs a store and has none.
pub(super) fn shared_state(engine: &Engine, tasks: &[Arc<Task>]) -> Vec<Problem> {
    let (core, mut found) = (&engine.core, Vec::new());
    let mut note = |text, transport: &str| {
        found.push(Problem { text, is_warning: false, transports: Some(vec![transport.into()]) })
    };
    for task in tasks {
        match task.check(core) {
            _ if core.stores.shared.is_none() => {
                note(format!("task `{}` {NO_STORE}", task.name()), &task.transport_name())
            }
            Err(why) => note(format!("task `{}`: {why}", task.name()), &task.transport_name()),
            Ok(()) => {}
        }
    }
    for source in engine.sources.iter().filter(|source| core.stores.for_limits(&source.endpoint).is_none()) {
        if source.limiter.is_some() {
            note(format!("the `rate_limiter` of `{}` {NO_STORE}", source.name()), source.name());
        }
        let needs_store = core.messages.iter().filter(|kind| kind.unique.is_some() || kind.has_limits());
        for kind in needs_store.map(|kind| &kind.stored) {
            if core
                .routes
                .get(&kind.id)
                .is_some_and(|route| route.senders.iter().any(|sender| **sender.name() == *source.name()))
            {
                note(format!("message `{}` at {} {NO_STORE}", kind.name, kind.location), source.name());
            }
        }
    }
    found
}

/// Refuses a worker that could not handle what its transports hold.
pub(super) fn worker(application: &Application, names: &[String]) -> Result<()> {
    let is_named = |name: &str| names.iter().any(|named| named == name);
    let parks_in_named = |name: &str| {
        let failures = application.engine.source(name).and_then(|source| source.failures.as_ref());
        failures.is_some_and(|failures| is_named(&failures.name))
    };
    let touches = |problem: &&Problem| {
        problem
            .transports
            .as_ref()
            .is_none_or(|touched| touched.iter().any(|name| is_named(name) || parks_in_named(name)))
    };
    let (warnings, errors): (Vec<_>, Vec<_>) =
        application.problems.iter().filter(touches).partition(|problem| problem.is_warning);
    warnings.iter().for_each(|problem| tracing::warn!("{}", problem.text));
    let errors: Vec<_> = errors.iter().map(|problem| problem.text.as_str()).collect();
    if errors.is_empty() { Ok(()) } else { Err(Error::Config(errors.join("\n"))) }
}
