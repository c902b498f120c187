use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::check::{self, Checks};
use super::transports::Wiring;
use super::{Application, Messenger, buses, handlers, routing};
use crate::backend::{Backends, memory};
use crate::bus::{Core, Recorder, Services, Step};
use crate::config::{self, Origin};
use crate::flow::Stores;
use crate::message::Result;
use crate::registry::Registry;
use crate::serializer::{Serializer, StampCodec};
use crate::store::SharedStore;
use crate::transport::{InvalidSetting, Transport, TransportSettings};
use crate::worker::{Engine, RetryStrategy};

/// Gathers what `messenger.yaml` cannot hold: services, and the code that it names.
#[must_use = "a builder does nothing until it is built"]
#[derive(Default)]
pub struct Builder {
    pub(crate) origin: Origin,
    variables: HashMap<String, String>,
    services: Services,
    serializers: HashMap<String, Arc<dyn Serializer>>,
    retry_strategies: HashMap<String, Arc<dyn RetryStrategy>>,
    pub(crate) backends: Backends,
    pub(crate) test: Option<TestOptions>,
}

/// Set by `TestMessenger`: every transport is in memory, and retries have no jitter.
#[derive(Default)]
pub(crate) struct TestOptions {
    /// The functions to keep, if not all.
    pub only: Vec<TypeId>,
    pub has_file: bool,
}

impl Builder {
    /// Reads this file, instead of looking for one.
    pub fn config_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.origin = Origin::File(path.into());
        self
    }

    /// Reads this YAML, and no file: neither `messenger.yaml` nor `.env`.
    pub fn config_text(mut self, yaml: impl Into<String>) -> Self {
        self.origin = Origin::Text(yaml.into());
        self
    }

    /// Sets a variable for this messenger alone, over the process's environment and `.env`.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// Makes a service available as [`Inject<T>`](crate::Inject). The last one of a type wins.
    pub fn provide<T: Any + Send + Sync>(mut self, service: T) -> Self {
        self.services.provide(service);
        self
    }

    /// Registers a serializer, for a transport's `serializer` key.
    pub fn serializer(mut self, name: impl Into<String>, serializer: impl Serializer) -> Self {
        self.serializers.insert(name.into(), Arc::new(serializer));
        self
    }

    /// Registers a retry strategy, for a transport's `retry_strategy.service` key.
    pub fn retry_strategy(mut self, name: impl Into<String>, strategy: impl RetryStrategy) -> Self {
        self.retry_strategies.insert(name.into(), Arc::new(strategy));
        self
    }

    /// Registers a backend for DSNs that start with `<scheme>://`. The factory must not connect.
    pub fn transport<T: Transport>(
        mut self,
        scheme: &str,
        factory: impl Fn(TransportSettings) -> Result<T, InvalidSetting> + Send + Sync + 'static,
    ) -> Self {
        let factory = move |settings| factory(settings).map(|transport| Arc::new(transport) as Arc<dyn Transport>);
        self.backends.factories.insert(scheme.to_ascii_lowercase(), Box::new(factory));
        self
    }

    /// Names one of the application's sqlx pools, for `doctrine://<name>` and `doctrine_transaction`.
    ///
    /// Handlers' transactions come from the pool. Queues use connections of their own with the same
    /// settings, so that a busy pool cannot starve them. `default` takes the place of `DATABASE_URL`.
    #[cfg(feature = "sql")]
    pub fn connection(mut self, name: impl Into<String>, pool: impl crate::backend::sql::Pool) -> Self {
        self.backends.databases.add_pool(name.into(), pool);
        self
    }

    /// Reads the configuration, and checks it against the code. It connects to nothing.
    pub async fn build(self) -> Result<Messenger> {
        let Self { origin, variables, services, serializers, retry_strategies, mut backends, test } = self;
        let (document, settings) = config::load(origin, variables)?;
        let locate = |fault| document.locate(fault);
        let registry = Registry::collect()?;
        backends.database_url.clone_from(&settings.database_url);
        let messages: Vec<_> = registry.messages.iter().copied().filter(|message| !message.is_built_in()).collect();
        let tasks = handlers::tasks(&registry, &settings, &messages, test.as_ref(), locate)?;
        let mut checks = Checks::new(&services);

        let wiring = Wiring::new(&settings, &mut backends);
        let serializers = super::serializers::Serializers::new(&settings, &registry, serializers);
        let transports = wiring.wire(&tasks, &messages, &serializers, &retry_strategies).map_err(locate)?;
        let mut buses = buses::chains(&settings.buses, &registry, &mut backends, &mut checks).map_err(locate)?;
        if test.as_ref().is_some_and(|test| !test.only.is_empty()) {
            buses.iter_mut().for_each(|bus| bus.allow_no_handlers = true);
        }
        let listeners = buses::listeners(&registry, &mut checks);
        let is_bare_test = test.as_ref().is_some_and(|test| !test.has_file);
        let mut routes = match is_bare_test {
            true => routing::Routes::default(),
            false => routing::routes(&settings, &messages, &transports.senders, &mut checks).map_err(locate)?,
        };
        handlers::attach(&mut routes, &registry, &buses, test.as_ref())?;
        if !is_bare_test {
            handlers::limit(&mut routes, &settings, &messages, test.is_some()).map_err(locate)?;
        }
        let mut problems = checks.finish(&settings.transports, &routes, &messages, &tasks, &transports, &buses);

        let transactions = buses.iter().flat_map(|bus| &bus.steps).filter_map(|step| match step {
            Step::Transaction(source) => Some(source.home()),
            _ => None,
        });
        let homes = transactions.chain(transports.store.iter().map(|store| store.backend.queue("default"))).collect();
        let recorder = test.map(|_| Recorder { is_bare: is_bare_test, ..Recorder::default() });
        let (default_bus, Backends { clock, io, .. }) = (settings.default_bus, backends);
        let stores = Stores::new(transports.store, SharedStore::new(memory::store(&clock), io.clone()));
        let core = Core {
            buses,
            default_bus,
            messages,
            stamps: StampCodec::new(registry.stamps),
            routes,
            senders: transports.senders,
            services,
            listeners,
            clock,
            stores,
            recorder,
        };
        let engine = Engine { core: Arc::new(core), sources: transports.sources, io, observers: Default::default() };
        problems.extend(check::shared_state(&engine, &tasks));
        let stop_signals = settings.stop_signals;
        Ok(Messenger(Arc::new(Application { engine: Arc::new(engine), tasks, problems, homes, stop_signals })))
    }
}
