//! Queues and the store in a SQL database. The logic is shared; a [`Dialect`] supplies what differs.
//!
//! A claim writes a random token and an expiry into unindexed columns. Every later statement about
//! the message names that token, so a worker that lost its lease changes nothing.

mod bookmark;
mod browser;
mod change;
mod database;
mod dialect;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
mod queue;
mod receiver;
mod rows;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod server;
mod session;
mod settle;
mod shared;
#[cfg(feature = "sqlite")]
mod sqlite;
mod store;
mod table;
mod transactions;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use database::Database;
use dialect::Dialect;
use indexmap::IndexMap;
use queue::{QueueOptions, SqlQueue};
use table::Table;
pub use transactions::Pool;
use transactions::{AnyPool, Transactions};

use super::{Backends, Opened, feature_of, needs_feature};
use crate::message::text;
use crate::transport::{InvalidSetting, TransactionSource, TransportSettings};

const DEFAULT_TABLE: &str = "msgq_messages";

/// The databases in use. Transports in one database share its connections and can share a commit.
#[derive(Default)]
pub(crate) struct Databases {
    /// The application's own, by name.
    pools: HashMap<String, Arc<dyn AnyPool>>,
    open: HashMap<String, Arc<Database>>,
    /// By database, name, whether it is Symfony's, and `auto_setup`.
    tables: IndexMap<(String, String, bool, bool), Arc<Table>>,
    transactions: HashMap<String, Arc<Transactions>>,
}

impl Databases {
    pub fn add_pool(&mut self, name: String, pool: impl Pool) {
        self.pools.insert(name, pool.erase().0);
    }

    pub(super) fn has_pool(&self, name: &str) -> bool {
        self.pools.contains_key(name)
    }
}

impl Backends {
    pub(super) fn open_sql(&mut self, mut settings: TransportSettings) -> Result<Opened, InvalidSetting> {
        let queue_name = settings.take_with("queue_name", queue::check_name)?;
        let table_name = settings.take_with("table_name", table::check_name)?;
        let auto_setup = settings.take_bool("auto_setup")?.unwrap_or(true);
        let options = QueueOptions::take(&mut settings)?;
        let dialect = match settings.dsn.scheme() {
            "doctrine" => self.named(settings.dsn.location().trim_end_matches('/'))?,
            _ => dialect_of(&mut settings)?,
        };
        settings.finish()?;

        let (database, is_shared) = (self.database(dialect), settings.speaks_symfony);
        let table = self.table(
            &database,
            table_name.as_deref().unwrap_or(if is_shared { shared::TABLE } else { DEFAULT_TABLE }),
            is_shared,
            auto_setup,
        );
        let queue = SqlQueue::new(&table, queue_name.as_deref().unwrap_or("default"), options);
        let (table, options) = match is_shared {
            true => (self.table(&database, DEFAULT_TABLE, false, auto_setup), QueueOptions::default()),
            false => (table, options),
        };
        Ok(Opened { store: Some(Arc::new(store::SqlStore { table, options })), transport: Arc::new(queue) })
    }

    /// Handled ids go beside the first transport in that database, or else into the default tables.
    pub(super) fn sql_transactions(
        &mut self,
        connection: &str,
        memory: Duration,
    ) -> Result<Arc<dyn TransactionSource>, InvalidSetting> {
        if let Some(shared) = self.databases.transactions.get(connection) {
            if shared.memory != memory {
                return Err(
                    "another bus keeps this connection's handled ids for another time; give both the same".into()
                );
            }
            return Ok(Arc::clone(shared) as _);
        }
        let database = self.database(self.named(connection)?);
        let auto_setup = self.databases.tables.keys().all(|(.., auto_setup)| *auto_setup);
        let beside =
            self.databases.tables.iter().find(|(_, table)| Arc::ptr_eq(&table.database, &database) && !table.is_shared);
        let table = beside
            .map(|(_, table)| Arc::clone(table))
            .unwrap_or_else(|| self.table(&database, DEFAULT_TABLE, false, auto_setup));
        let source = Arc::new(Transactions::new(table, self.databases.pools.get(connection).cloned(), memory));
        Ok(Arc::clone(self.databases.transactions.entry(connection.into()).or_insert(source)) as _)
    }

    fn database(&mut self, dialect: Box<dyn Dialect>) -> Arc<Database> {
        Arc::clone(
            self.databases.open.entry(dialect.identity()).or_insert_with(|| Database::new(dialect, self.io.clone())),
        )
    }

    fn table(&mut self, database: &Arc<Database>, name: &str, is_shared: bool, auto_setup: bool) -> Arc<Table> {
        let known = self.databases.tables.entry((database.dialect.identity(), name.into(), is_shared, auto_setup));
        Arc::clone(known.or_insert_with(|| Table::new(database, name, auto_setup, is_shared)))
    }

    fn named(&self, name: &str) -> Result<Box<dyn Dialect>, InvalidSetting> {
        let pools = &self.databases.pools;
        if let Some(pool) = pools.get(name) {
            return Ok(pool.dialect());
        }
        if name != "default" {
            let unknown = text::unknown("connection", name, pools.keys().map(String::as_str).chain(["default"]));
            return Err(format!("{unknown} (others come from `Builder::connection`)").into());
        }
        let url = self.database_url.as_ref().ok_or(
            "the `default` connection needs the variable DATABASE_URL; set it in `.env`, for example to `sqlite://var/msgq.db`",
        )?;
        let read = || {
            let mut settings = TransportSettings::new(name, url.parse()?, serde_json::Map::new());
            let dialect = dialect_of(&mut settings)?;
            settings.finish().map(|()| dialect)
        };
        read().map_err(|why: InvalidSetting| format!("DATABASE_URL: {why}").into())
    }
}

/// Takes the options that belong to the connection.
fn dialect_of(settings: &mut TransportSettings) -> Result<Box<dyn Dialect>, InvalidSetting> {
    // Doctrine's own. The server tells its version, and msgq always speaks UTF-8.
    for option in ["serverVersion", "charset"] {
        settings.take(option);
    }
    let scheme = settings.dsn.scheme();
    match feature_of(scheme).filter(|feature| ["sqlite", "postgres", "mysql"].contains(feature)) {
        #[cfg(feature = "sqlite")]
        Some("sqlite") => Ok(Box::new(sqlite::Sqlite::from_settings(settings)?)),
        #[cfg(feature = "postgres")]
        Some("postgres") => Ok(Box::new(postgres::Postgres::from_settings(settings)?)),
        #[cfg(feature = "mysql")]
        Some("mysql") => Ok(Box::new(mysql::MySql::from_settings(settings)?)),
        Some(feature) => Err(needs_feature(scheme, feature)),
        None => Err(text::unknown("database scheme", scheme, ["sqlite", "postgres", "mysql"]).into()),
    }
}
