//! What differs between the SQL databases.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::Table;
use super::queue::SqlQueue;
use super::receiver::ClaimRequest;
use super::rows::{self, DELIVERY, NewRow};
use super::session::{Param, Session, SqlResult, Statement};
use super::transactions::AnyPool;
use crate::transport::{AnyConnection, Claim, Delivery};

#[async_trait]
pub(super) trait Dialect: Send + Sync + 'static {
    /// Equal for two DSNs that name one database in the same way. It may hold a password.
    fn identity(&self) -> String;

    fn traits(&self) -> &'static Traits;

    async fn connect(&self) -> SqlResult<Box<dyn Session>>;

    /// A pool for handlers' transactions, where the application has given none.
    fn pool(&self) -> Arc<dyn AnyPool>;

    /// The application's connection, if it is one of this driver's.
    fn session<'a>(&self, connection: &'a mut AnyConnection) -> Option<&'a mut dyn Session>;

    /// Whether the application's connection reaches this very table, which is created if need be.
    async fn admit(&self, table: &Arc<Table>, theirs: &mut dyn Session) -> SqlResult<bool>;

    /// Statements that create the tables of `table`, and can run again.
    fn schema(&self, table: &str) -> Vec<String>;

    /// An `INSERT` of `into_values` that skips a row whose key exists.
    fn insert_or_skip(&self, into_values: &str) -> String {
        format!("INSERT INTO {into_values} ON CONFLICT DO NOTHING")
    }

    fn insert<'a>(&self, queue: &'a SqlQueue, rows: Vec<NewRow<'a>>) -> Statement<'a> {
        let values = vec![format!("(?, ?, ? + ? * {}, ?, ?)", self.traits().now); rows.len()].join(", ");
        let statement =
            Statement::new(format!("INSERT INTO {} ({}) VALUES {values}", queue.table.name, NewRow::COLUMNS));
        rows.into_iter().fold(statement, |statement, row| {
            let statement = statement.bind(&*queue.name).bind(row.rank).bind(row.due).bind(row.is_relative);
            statement.bind(row.headers).bind(Param::Bytes(row.body))
        })
    }

    /// Wakes other processes' workers, where the database can.
    fn notify<'a>(&self, _queue: &'a SqlQueue) -> Option<Statement<'a>> {
        None
    }

    /// The table, for a statement that should walk the index of due messages.
    fn by_due(&self, table: &str) -> String {
        table.into()
    }

    /// The table, for a statement that names rows by id.
    fn by_id(&self, table: &str) -> String {
        table.into()
    }

    /// The start of a `DELETE` of rows named by id.
    fn delete_by_id(&self, table: &str) -> String {
        format!("DELETE FROM {table}")
    }

    /// A condition that `id` is one of `ids`, and its parameter if it has one.
    fn id_among(&self, ids: &[i64]) -> (String, Option<Param<'static>>);

    /// Reads the messages that `rows`, a statement from its `FROM` on, chooses.
    async fn deliveries(&self, session: &mut dyn Session, rows: Statement<'_>) -> SqlResult<Vec<Delivery>> {
        session.fetch(Statement { sql: format!("SELECT {DELIVERY} {}", rows.sql), ..rows }, rows::read).await
    }

    /// Leases messages.
    async fn claim(&self, queue: &SqlQueue, request: &ClaimRequest) -> SqlResult<Claim>;

    /// Whether anything may have been committed in the last few polls. It costs far less than a query.
    fn is_astir(&self) -> bool {
        true
    }

    /// Raises the table's signals for other processes' messages, for as long as the result is kept.
    fn listen(&self, _table: &Arc<Table>) -> Option<Arc<dyn Any + Send + Sync>> {
        None
    }
}

pub(super) struct Traits {
    /// The database's clock, in milliseconds since 1970, rounded down.
    pub now: &'static str,
    pub begin: &'static str,
    /// Whether a read needs the planner settings that `begin` makes.
    pub reads_in_transaction: bool,
    /// Whether one open transaction stops all other writes.
    pub has_one_writer: bool,
    /// Whether its claim follows [`ClaimRequest::after`].
    pub uses_bookmarks: bool,
    /// Lets one transaction at a time create tables, where `IF NOT EXISTS` alone would race.
    pub schema_lock: Option<&'static str>,
    /// Selects a warning for each setting that can lose a commit, or fill the disk.
    pub durability: Option<&'static str>,
    pub symfony: super::shared::Layout,
    /// The most rows in one `INSERT`.
    pub insert_rows: usize,
    /// How many more inserts are worth starting while one commits.
    pub overlapping_inserts: usize,
    /// How often an idle worker that nothing wakes looks for messages from other processes.
    pub poll: Duration,
}
