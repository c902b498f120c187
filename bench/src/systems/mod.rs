//! The systems under test, behind one trait.

mod amqp;
mod apalis;
mod apalis_mysql;
mod apalis_postgres;
mod apalis_redis;
mod apalis_sqlite;
mod bare_lapin;
mod bare_redis;
mod bare_sql;
mod bullmq;
mod graphile;
mod msgq;
mod redis;
mod river;
mod server;
mod sql;
mod symfony;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use async_trait::async_trait;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
pub use server::Server;
use tokio_util::sync::CancellationToken;

/// Of the exchange and the queue on a broker, and in every key on Redis.
const NAME: &str = "msgq_bench";

/// An id and 100 bytes of text.
#[derive(::msgq::Message, Clone, Serialize, Deserialize)]
pub struct Job {
    pub id: u64,
    pub text: String,
}

impl Job {
    pub fn new(id: u64) -> Self {
        Self { id, text: "x".repeat(100) }
    }
}

/// All that a handler does.
pub type OnJob = Arc<dyn Fn(u64) + Send + Sync>;

/// One queue, empty when it is opened.
#[async_trait]
pub trait System: Send + Sync {
    /// Returns once the job is durable.
    async fn enqueue(&self, job: Job) -> Result<()>;

    /// The system's fastest way to store many.
    async fn enqueue_bulk(&self, jobs: Vec<Job>) -> Result<()>;

    /// Has a worker answer with the job's id, which no other request in flight may have.
    async fn ask(&self, _job: Job) -> Result<u64> {
        bail!("this system has no replies")
    }

    /// Untimed help for a system whose worker cannot start on a large backlog.
    async fn prepare_backlog(&self) -> Result<()> {
        Ok(())
    }

    /// Calls `on_job` with the id of each job, until `stop` is cancelled.
    async fn work(&self, on_job: OnJob, stop: CancellationToken) -> Result<()>;

    /// Counts the due jobs that the store does not yet show as done.
    async fn unacknowledged(&self) -> Result<u64>;

    /// Whether that count misses the jobs that a running worker holds.
    fn hides_deliveries(&self) -> bool {
        false
    }

    /// Freezes the planner's statistics, and then adds rows that are due in a year.
    async fn make_stale(&self, _future_rows: u64) -> Result<()> {
        bail!("this backend keeps no statistics")
    }

    /// Removes what it created on a server.
    async fn close(&self) -> Result<()>;
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Backend {
    Sqlite,
    Postgres,
    Mysql,
    Amqp,
    Redis,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Msgq,
    Peer,
    Bare,
}

type Opening = BoxFuture<'static, Result<Arc<dyn System>>>;

pub struct Entrant {
    pub name: &'static str,
    pub role: Role,
    pub has_replies: bool,
    pub open: fn(String) -> Opening,
}

macro_rules! entrant {
    ($name:literal, $role:ident, $system:ty $(, $argument:expr)?) => {
        Entrant {
            name: $name,
            role: Role::$role,
            has_replies: false,
            open: |url| Box::pin(async move { Ok(Arc::new(<$system>::open(&url $(, $argument)?).await?) as _) }),
        }
    };
}

/// Those that read a queue in Symfony's format, on any backend.
pub fn sharing_entrants(backend: Backend) -> Vec<Entrant> {
    let mut entrants = vec![
        entrant!("msgq", Msgq, msgq::Msgq, msgq::Format::Symfony),
        entrant!("4 Symfony workers", Peer, symfony::Symfony),
    ];
    if backend == Backend::Amqp {
        entrants.push(entrant!("lapin", Bare, bare_lapin::BareLapin, msgq::Format::Symfony));
    }
    entrants
}

impl Entrant {
    fn with_replies(self) -> Self {
        Self { has_replies: true, ..self }
    }
}

impl Backend {
    pub fn url(self, folder: &Path) -> String {
        let from = |variable, default: &str| std::env::var(variable).unwrap_or_else(|_| default.into());
        match self {
            Self::Sqlite => format!("sqlite://{}/queue.db", folder.display()),
            Self::Postgres => from("MSGQ_TEST_POSTGRES", "postgres://postgres@127.0.0.1:5432/postgres"),
            Self::Mysql => from("MSGQ_TEST_MYSQL", "mysql://root@127.0.0.1:3306/test"),
            Self::Amqp => from("MSGQ_TEST_AMQP", "amqp://guest:guest@127.0.0.1:5672/%2f"),
            Self::Redis => from("MSGQ_TEST_REDIS", "redis://127.0.0.1:6379"),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Sqlite => "SQLite",
            Self::Postgres => "PostgreSQL",
            Self::Mysql => "MySQL",
            Self::Amqp => "RabbitMQ",
            Self::Redis => "Redis",
        }
    }

    pub fn has_statistics(self) -> bool {
        self == Self::Postgres
    }

    pub fn entrants(self) -> Vec<Entrant> {
        let mut entrants = vec![entrant!("msgq", Msgq, msgq::Msgq, msgq::Format::Native).with_replies()];
        entrants.extend(match self {
            Self::Sqlite => {
                vec![entrant!("apalis", Peer, apalis_sqlite::ApalisSqlite), entrant!("sqlx", Bare, bare_sql::BareSql)]
            }
            Self::Postgres => vec![
                entrant!("graphile_worker", Peer, graphile::Graphile),
                entrant!("apalis", Peer, apalis_postgres::ApalisPostgres),
                entrant!("River", Peer, river::River),
                entrant!("sqlx", Bare, bare_sql::BareSql),
            ],
            Self::Mysql => {
                vec![entrant!("apalis", Peer, apalis_mysql::ApalisMysql), entrant!("sqlx", Bare, bare_sql::BareSql)]
            }
            Self::Amqp => vec![entrant!("lapin", Bare, bare_lapin::BareLapin, msgq::Format::Native).with_replies()],
            Self::Redis => vec![
                entrant!("apalis", Peer, apalis_redis::ApalisRedis),
                entrant!("BullMQ", Peer, bullmq::Bullmq),
                entrant!("redis-rs", Bare, bare_redis::BareRedis),
            ],
        });
        entrants
    }
}
