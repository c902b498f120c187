//! Opens the declared transports, and adds those that are implied: for schedules, and for failures.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use super::serializers::Serializers;
use crate::backend::{Backends, Opened, memory};
use crate::bus::Sender;
use crate::config::{At, Declared, Fault, Place, Retry, Settings};
use crate::message::{MessageType, text};
use crate::scheduler::{Schedule, Task, transport_name};
use crate::store::SharedStore;
use crate::transport::{Endpoint, Transport, TransportSettings};
use crate::worker::{ExponentialBackoff, RetryStrategy, Source};

type Named<T> = HashMap<String, Arc<T>>;

pub(super) struct Transports {
    pub senders: FxHashMap<Arc<str>, Sender>,
    pub sources: Vec<Arc<Source>>,
    pub store: Option<SharedStore>,
}

pub(super) struct Wiring<'a> {
    settings: &'a Settings,
    backends: &'a mut Backends,
    queues: IndexMap<String, Queue>,
    synchronous: Vec<&'a str>,
    store: Option<SharedStore>,
}

struct Queue {
    declared: Declared,
    transport: Arc<dyn Transport>,
    /// The name of its failure transport.
    failures: Option<String>,
}

impl<'a> Wiring<'a> {
    pub fn new(settings: &'a Settings, backends: &'a mut Backends) -> Self {
        let (queues, synchronous, store) = Default::default();
        Self { settings, backends, queues, synchronous, store }
    }

    pub fn wire(
        mut self,
        tasks: &[Arc<Task>],
        messages: &[&'static MessageType],
        serializers: &Serializers<'_>,
        strategies: &Named<dyn RetryStrategy>,
    ) -> Result<Transports, Fault> {
        self.open_declared()?;
        let schedules = self.open_schedules(tasks)?;
        self.link_failures()?;

        let mut endpoints = HashMap::new();
        for (name, Queue { declared, transport, .. }) in &self.queues {
            let serializer = serializers.choose(declared)?;
            endpoints.insert(
                name,
                Endpoint::new(
                    name,
                    Arc::clone(transport),
                    serializer,
                    declared.max_message_size,
                    self.backends.io.clone(),
                ),
            );
        }
        let outboxes = self.link_outboxes(&endpoints)?;
        let source = |(name, queue): (&String, &Queue)| {
            let endpoint = Arc::clone(&endpoints[name]);
            let schedule = schedules.get(name).zip(self.store.clone()).map(|(schedule, store)| Schedule {
                name: schedule.clone(),
                endpoint: Arc::clone(&endpoint),
                store,
                declared: tasks.iter().filter(|task| task.schedule == *schedule).cloned().collect(),
                messages: messages.into(),
            });
            let limiter = queue.declared.rate_limiter.as_ref().map(|At { value, place }| {
                match outboxes.contains(&name.as_str()) {
                    true => Err(place.fault("an outbox runs no handlers; limit the transport that it feeds")),
                    false => self.settings.limiter(value, self.backends.is_test)?.map_err(|why| place.fault(why)),
                }
            });
            Ok(Arc::new(Source {
                retry: self.retry(&queue.declared.retry, strategies)?,
                failures: queue.failures.as_ref().map(|failures| Arc::clone(&endpoints[failures])),
                holds_failures: self.holds_failures(name),
                is_outbox: outboxes.contains(&name.as_str()),
                concurrency: queue.declared.concurrency,
                unknown_type_grace: queue.declared.unknown_type_grace,
                limiter: limiter.transpose()?.flatten(),
                schedule: schedule.map(Arc::new),
                endpoint,
            }))
        };
        let sources = self.queues.iter().map(source).collect::<Result<_, _>>()?;

        let declared = self
            .settings
            .transports
            .iter()
            .filter(|declared| !outboxes.contains(&declared.name.as_str()))
            .filter_map(|declared| endpoints.get(&declared.name));
        let senders =
            declared.cloned().map(Sender::Queue).chain(self.synchronous.iter().map(|&name| Sender::Sync(name.into())));
        let senders = senders.map(|sender| (Arc::clone(sender.name()), sender)).collect();
        Ok(Transports { senders, sources, store: self.store })
    }

    fn open_declared(&mut self) -> Result<(), Fault> {
        let mut stores = Vec::new();
        for declared in &self.settings.transports {
            let opened = match scheme(declared) {
                Some("sync") => {
                    self.synchronous.push(&declared.name);
                    continue;
                }
                Some("schedule") => continue,
                _ if self.backends.is_test => memory::open(&self.backends.clock),
                _ => {
                    let mut backend = declared.backend.clone()?;
                    backend.value.speaks_symfony = self.settings.speaks_symfony(declared);
                    self.open(backend, &declared.place)?
                }
            };
            let can = opened.transport.capabilities();
            stores.extend(opened.store.filter(|_| !can.in_process).map(|store| (store, can.transactions)));
            self.add(declared.clone(), opened.transport);
        }
        let store =
            match self.backends.is_test {
                true => memory::open(&self.backends.clock).store,
                false => match self.settings.store.clone()? {
                    Some(At { value, place }) => {
                        let store = self.open(At { value, place: place.clone() }, &place)?.store;
                        Some(store.ok_or_else(|| {
                            place.fault("this backend cannot be a store; name a SQL database or a Redis")
                        })?)
                    }
                    // The first SQL database, or else the first of any.
                    None => stores.into_iter().min_by_key(|(_, is_sql)| !is_sql).map(|(store, _)| store),
                },
            };
        self.store = store.map(|backend| SharedStore::new(backend, self.backends.io.clone()));
        Ok(())
    }

    fn open(&mut self, At { value: settings, place }: At<TransportSettings>, parent: &Place) -> Result<Opened, Fault> {
        let in_dsn: Vec<_> = settings.dsn.query().map(|(key, _)| key).collect();
        self.backends.open(settings).map_err(|why| match why.option.filter(|option| !in_dsn.contains(option)) {
            Some(option) => parent.join("options").join(&option).fault(why.reason),
            None => place.fault(why.reason),
        })
    }

    /// A schedule's ticks wait on the store's backend, unless its transport is declared with a DSN of its own.
    ///
    /// Returns the name of each schedule, by that of its transport.
    fn open_schedules(&mut self, tasks: &[Arc<Task>]) -> Result<IndexMap<String, String>, Fault> {
        let named = tasks.iter().map(|task| &task.schedule).chain(self.settings.schedules.iter().map(|(name, _)| name));
        let mut schedules: IndexMap<_, _> = named.map(|name| (transport_name(name), name.clone())).collect();
        let declared = self.settings.transports.iter().filter(|declared| scheme(declared) == Some("schedule"));
        for Declared { name, backend, .. } in declared.clone() {
            let At { value: settings, place } = backend.clone()?;
            let expected = transport_name(settings.dsn.location());
            if *name != expected {
                return Err(place.fault(format!("the transport of this schedule must be named `{expected}`")));
            }
            if !settings.clone().take_all().is_empty() {
                return Err(
                    place.fault(format!("`schedule://` takes no options; give `{name}` a backend's DSN instead"))
                );
            }
            schedules.insert(expected, settings.dsn.location().into());
        }
        let Some(store) = self.store.clone() else { return Ok(schedules) };
        let implied = schedules.keys().map(|name| Declared::implied(name));
        for declared in declared.cloned().chain(implied) {
            if !self.queues.contains_key(&declared.name) {
                let transport = store.backend.queue(&declared.name);
                self.add(declared, transport);
            }
        }
        Ok(schedules)
    }

    fn add(&mut self, declared: Declared, transport: Arc<dyn Transport>) {
        self.queues.insert(declared.name.clone(), Queue { declared, transport, failures: None });
    }

    /// Gives each transport somewhere to park. So has a failure transport, since it may be consumed too.
    fn link_failures(&mut self) -> Result<(), Fault> {
        let global = self.settings.failure_transport.as_ref();
        let named = self.queues.values().filter_map(|queue| queue.declared.failure_transport.as_ref()).chain(global);
        let named: Vec<At<String>> = named.cloned().collect();
        if let Some(At { value, place }) = named.iter().find(|name| !self.queues.contains_key(&name.value)) {
            return Err(place.fault(match self.synchronous.contains(&value.as_str()) {
                true => "`sync://` cannot keep failed messages; name a transport that stores them".into(),
                false => text::unknown("transport", value, self.queues.keys().map(String::as_str)),
            }));
        }

        let is_named = |name: &String| named.iter().any(|named| named.value == *name);
        let mut unlinked: Vec<_> = self.queues.keys().rev().map(|name| (name.clone(), is_named(name))).collect();
        while let Some((name, holds_failures)) = unlinked.pop() {
            let chosen = self.queues[&name].declared.failure_transport.as_ref().or(global.filter(|_| !holds_failures));
            let failures = match chosen.filter(|chosen| chosen.value != name) {
                Some(chosen) => chosen.value.clone(),
                None => self.implied_failures(&name)?,
            };
            if !holds_failures && !is_named(&failures) {
                unlinked.push((failures.clone(), true));
            }
            self.queues[&name].failures = Some(failures);
        }
        self.queues.values().try_for_each(|queue| self.refuse_loop(queue))
    }

    fn implied_failures(&mut self, name: &str) -> Result<String, Fault> {
        let (Queue { declared, transport, .. }, implied) = (&self.queues[name], format!("{name}_failed"));
        if self.is_routed(&implied) {
            return Err(declared.place.fault(format!(
                "its failures would go to `{implied}`, which messages are routed to; set `failure_transport`"
            )));
        }
        if !self.queues.contains_key(&implied) {
            let missing = || declared.place.fault("this backend has no queue for failures; set `failure_transport`");
            let transport = transport.failure_queue().ok_or_else(missing)?;
            // Beside Symfony's table it is in that table, and so in that format.
            let is_shared = self.settings.speaks_symfony(declared) && transport.capabilities().transactions;
            let serializer = self.settings.serializer_of(declared).filter(|_| is_shared).cloned();
            self.add(Declared { serializer, ..Declared::implied(&implied) }, transport);
        }
        Ok(implied)
    }

    /// A message parked in a queue that it came from would be tried for ever.
    fn refuse_loop(&self, queue: &Queue) -> Result<(), Fault> {
        let next = |queue: &Queue| self.queues.get(queue.failures.as_ref()?);
        let mut chain = std::iter::successors(next(queue), |queue| next(queue)).take(self.queues.len());
        let is_same = |other: &&Queue| {
            Arc::ptr_eq(&other.transport, &queue.transport) || other.transport.is_same_queue(&*queue.transport)
        };
        chain.find(is_same).map_or(Ok(()), |other| {
            let (name, other) = (&queue.declared.name, &other.declared.name);
            Err(queue.declared.place.fault(format!(
                "the failures of `{name}` would come back to it through `{other}`; give the failure transport its own `queue_name`"
            )))
        })
    }

    /// Returns the names of the outboxes. A test sends straight to each transport.
    fn link_outboxes(&self, endpoints: &HashMap<&String, Arc<Endpoint>>) -> Result<Vec<&'a str>, Fault> {
        let mut outboxes = Vec::new();
        for declared in &self.settings.transports {
            let (Some(At { value: name, place }), Some(endpoint)) = (&declared.outbox, endpoints.get(&declared.name))
            else {
                continue;
            };
            let unknown = || place.fault(text::unknown("transport", name, self.queues.keys().map(String::as_str)));
            let outbox = endpoints.get(name).ok_or_else(unknown)?;
            if self.is_routed(name) || self.holds_failures(name) || self.queues[name].declared.outbox.is_some() {
                return Err(
                    place.fault(format!("`{name}` is in use; an outbox needs a transport and `queue_name` of its own"))
                );
            }
            if !outbox.capabilities.transactions && !outbox.capabilities.in_process {
                return Err(place.fault("an outbox must be a SQL transport"));
            }
            if !self.backends.is_test {
                endpoint.outbox.get_or_init(|| Arc::clone(outbox));
            }
            outboxes.push(name.as_str());
        }
        Ok(outboxes)
    }

    fn is_routed(&self, name: &str) -> bool {
        self.settings.routing.iter().flat_map(|rule| &rule.senders).any(|sender| sender.value == name)
    }

    fn holds_failures(&self, name: &str) -> bool {
        self.settings.failure_transport.as_ref().is_some_and(|global| global.value == name)
            || self.queues.values().any(|queue| queue.failures.as_deref() == Some(name))
    }

    fn retry(&self, retry: &Retry, own: &Named<dyn RetryStrategy>) -> Result<Arc<dyn RetryStrategy>, Fault> {
        match retry {
            Retry::Backoff(backoff) if self.backends.is_test => {
                Ok(Arc::new(ExponentialBackoff { jitter: 0.0, ..*backoff }))
            }
            Retry::Backoff(backoff) => Ok(Arc::new(*backoff)),
            Retry::Service(At { value, place }) => {
                let unknown = || place.fault(text::unknown("retry strategy", value, own.keys().map(String::as_str)));
                own.get(value).cloned().ok_or_else(unknown)
            }
        }
    }
}

fn scheme(declared: &Declared) -> Option<&str> {
    declared.backend.as_ref().ok().map(|backend| backend.value.dsn.scheme())
}
