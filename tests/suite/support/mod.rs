//! Sets up an application on a backend, for one test.

mod audit;
mod backend;
mod browser;
mod http;
mod process;
mod proxy;
pub mod rabbit;
pub mod redis_node;
#[macro_use]
mod sql;
pub mod sql_node;

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

pub use audit::Audit;
pub use backend::Backend;
pub use browser::Browser;
pub use http::Site;
pub use msgq::prelude::*;
pub use msgq::testing::TestMessenger;
pub use msgq_tests::{Act, Add, Job, Ledger, Locked, Raw, Row};
pub use process::{Finished, Process};
pub use proxy::{Network, Proxy};
pub use serde::{Deserialize, Serialize};
pub use serde_json::{Value, json};
pub use sql::Sql;
use tempfile::TempDir;

/// Runs each named `async fn(Backend)` on every backend of a kind.
macro_rules! on_backends {
    ($kind:ident: $($test:ident),+ $(,)?) => { $(mod $test { on_backends!(@$kind $test); })+ };
    (@all $test:ident) => { on_backends!(@one $test memory); on_backends!(@durable $test); };
    (@durable $test:ident) => { on_backends!(@one $test sqlite); on_backends!(@server $test); };
    (@stores $test:ident) => { on_backends!(@sql $test); on_backends!(@redis $test); };
    (@server $test:ident) => { on_backends!(@sql_server $test); on_backends!(@amqp $test); on_backends!(@redis $test); };
    (@redis $test:ident) => { on_backends!(@one $test redis #[ignore = "needs Redis"]); };
    (@with_php $test:ident) => { on_backends!(@one $test sqlite #[ignore = "needs PHP"]); on_backends!(@sql_server $test); on_backends!(@classic $test); on_backends!(@redis $test); };
    (@amqp $test:ident) => { on_backends!(@classic $test); on_backends!(@one $test quorum #[ignore = "needs RabbitMQ"]); };
    (@classic $test:ident) => { on_backends!(@one $test classic #[ignore = "needs RabbitMQ"]); };
    (@sql $test:ident) => { on_backends!(@one $test sqlite); on_backends!(@sql_server $test); };
    (@sql_server $test:ident) => { on_backends!(@postgres $test); on_backends!(@one $test mysql #[ignore = "needs MySQL"]); };
    (@postgres $test:ident) => { on_backends!(@one $test postgres #[ignore = "needs PostgreSQL"]); };
    (@one $test:ident $backend:ident $(#[$attribute:meta])*) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        $(#[$attribute])*
        async fn $backend() {
            let test = super::$test($crate::support::Backend::$backend());
            tokio::time::timeout(std::time::Duration::from_mins(5), test).await.expect("the test never ended");
        }
    };
}

/// Asserts that the first value's text has each of the others in it.
macro_rules! assert_has {
    ($text:expr, $($part:expr),+ $(,)?) => {{
        let text = $text.to_string();
        $(assert!(text.contains(&$part.to_string()), "expected {:?} in:\n{text}", $part);)+
    }};
}

/// In seconds.
pub const RENEWABLE_LEASE: u64 = 3;

/// Long enough for a rival to take over a [`RENEWABLE_LEASE`] that is not renewed.
pub const TAKEOVER_MILLIS: u64 = 7500;

pub const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A loopback port that nothing listens on, and that no other test gets.
///
/// It is below those that the system hands out, which any connection could take while a server restarts.
pub fn free_port() -> u16 {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let next = || 10_000 + (std::process::id() % 120 * 100 + TRIED.fetch_add(1, Ordering::Relaxed)) as u16;
    std::iter::repeat_with(next).find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

pub const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A setting that makes a test longer, or tries another seed.
pub fn setting(variable: &str, usual: u64) -> u64 {
    std::env::var(variable).map_or(usual, |text| text.parse().expect(variable))
}

pub fn range(count: u64) -> Vec<u64> {
    (0..count).collect()
}

/// A message that two kills happen to strike while it runs alone cannot be told from poison. No other may be parked.
pub fn assert_only_unlucky(parked: &[Value], kills: usize) {
    assert!(parked.len() <= kills / 2, "{kills} kills parked {parked:?}");
    parked.iter().for_each(|failed| assert_has!(failed["error"], "twice while it ran alone"));
}

/// A folder with a `messenger.yaml` and a ledger.
///
/// `Job` is routed to `async`. `other` is a second queue, and `raw` writes into `async` like another system.
pub struct App {
    pub backend: Backend,
    pub ledger: Ledger,
    folder: TempDir,
}

impl App {
    pub fn on(backend: Backend) -> Self {
        Self::with(backend, "")
    }

    /// With a lease of one second, so that a dead worker's messages come back soon.
    pub fn with_short_lease(backend: Backend) -> Self {
        Self::on(backend.with_lease(1))
    }

    /// With a lease of three seconds, which a live worker keeps even on a busy machine.
    pub fn with_renewable_lease(backend: Backend) -> Self {
        Self::on(backend.with_lease(RENEWABLE_LEASE))
    }

    /// `overrides` is YAML that is merged over the usual settings.
    pub fn with(backend: Backend, overrides: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let app = Self { backend, ledger: Ledger::open(folder.path()), folder };
        let ([main, other], store) = (["async", "other"].map(|queue| app.backend.dsn(queue)), app.backend.store());
        let yaml = format!(
            "store: '{store}'
transports:
  async: {{ dsn: '{main}', retry_strategy: {{ delay: 20, jitter: 0 }} }}
  other: '{other}'
  raw: {{ dsn: '{main}', serializer: raw }}
routing: {{ Job: async }}
when@dev: {{ {overrides} }}
"
        );
        app.write("messenger.yaml", yaml);
        app
    }

    /// With a file of the test's own.
    pub fn with_file(yaml: impl AsRef<[u8]>) -> Self {
        let app = Self::on(Backend::memory());
        app.write("messenger.yaml", yaml);
        app
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        let path = self.folder().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    pub fn builder(&self) -> msgq::Builder {
        // The listeners in `api::extensions` hear every test, and write only where there is a trace.
        let builder = Messenger::builder().provide(None::<Trace>).provide(Trace::default());
        msgq_tests::builder(builder, &self.ledger).config_file(self.folder().join("messenger.yaml"))
    }

    pub async fn messenger(&self) -> Messenger {
        self.builder().build().await.unwrap()
    }

    /// Stores jobs through a new messenger, and returns that.
    pub async fn dispatch(&self, jobs: impl IntoIterator<Item = Job, IntoIter: Send>) -> Messenger {
        let messenger = self.messenger().await;
        messenger.bus().dispatch_all(jobs).await.unwrap();
        messenger
    }
}

/// What handlers and middleware did in a test with no backend.
#[derive(Clone, Default)]
pub struct Trace(std::sync::Arc<parking_lot::Mutex<Vec<String>>>);

impl Trace {
    pub fn note(&self, what: impl Into<String>) {
        self.0.lock().push(what.into());
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }
}

/// A test messenger with this file, and the trace that its handlers write.
pub async fn traced(yaml: &str) -> (TestMessenger, Trace) {
    let trace = Trace::default();
    (TestMessenger::builder().config_text(yaml).provide(trace.clone()).build().await.unwrap(), trace)
}

/// Runs `async` in order until nothing is left.
pub async fn drain(messenger: &Messenger) {
    messenger.worker(["async"]).concurrency(1).stop_when_empty().run().await.unwrap();
}
