//! MySQL 8 and MariaDB 10.6, and later.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError, MySqlPoolOptions, MySqlRow};
use sqlx::{AssertSqlSafe, ConnectOptions, Executor, MySqlConnection};

use super::dialect::{Dialect, Traits};
use super::queue::SqlQueue;
use super::receiver::ClaimRequest;
use super::rows::id_and_size;
use super::session::{Fault, Param, Results, Row, Session, SqlResult, Statement, driver};
use super::shared::Layout;
use super::transactions::{AnyPool, SqlDriver};
use super::{Table, server};
use crate::transport::{AnyConnection, BackendError, Claim, InvalidSetting, TransportSettings};

const TRAITS: Traits = Traits {
    // Unlike `UNIX_TIMESTAMP(NOW(3))`, this is right in the repeated hour of any session's zone.
    now: "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
    begin: "BEGIN",
    reads_in_transaction: false,
    has_one_writer: false,
    uses_bookmarks: false,
    schema_lock: None,
    durability: Some(
        "SELECT 'innodb_flush_log_at_trx_commit is not 1, so a crash can lose messages' FROM DUAL \
         WHERE @@innodb_flush_log_at_trx_commit NOT IN (1, 3)",
    ),
    symfony: Layout {
        id: "BIGINT AUTO_INCREMENT PRIMARY KEY",
        text: "LONGTEXT CHARACTER SET utf8mb4",
        time: "DATETIME",
        inline_indexes: Some(",\n    INDEX (queue_name), INDEX (available_at), INDEX (delivered_at)"),
        locking: "FOR UPDATE SKIP LOCKED",
    },
    insert_rows: 512,
    overlapping_inserts: 1,
    poll: Duration::from_millis(35),
};

/// The default isolation takes gap locks, on which claims and inserts deadlock. MariaDB turns a long
/// `IN` list into a join, which locks rows that it does not name. A session that a client has left
/// half open must give up its locks.
const SESSION: [&str; 2] = [
    "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
    "SET SESSION autocommit = 1, innodb_lock_wait_timeout = 2, wait_timeout = 30 \
     /*M!100600 , wait_timeout = DEFAULT, idle_transaction_timeout = 10, in_predicate_conversion_threshold = 0 */",
];

const OPTIONS: &[(&str, &str)] = &[
    ("ssl-mode", "ssl-mode"),
    ("sslmode", "ssl-mode"),
    ("ssl-ca", "ssl-ca"),
    ("ssl-cert", "ssl-cert"),
    ("ssl-key", "ssl-key"),
    ("socket", "socket"),
    ("unix_socket", "socket"),
    ("timezone", "timezone"),
    ("collation", "collation"),
];

pub(super) struct MySql {
    options: MySqlConnectOptions,
}

impl MySql {
    pub fn from_settings(settings: &mut TransportSettings) -> Result<Self, InvalidSetting> {
        server::connect_options("mysql", settings, OPTIONS).map(|options| Self { options })
    }
}

#[async_trait]
impl Dialect for MySql {
    fn identity(&self) -> String {
        format!("{:?}", self.options)
    }

    fn traits(&self) -> &'static Traits {
        &TRAITS
    }

    async fn connect(&self) -> SqlResult<Box<dyn Session>> {
        let mut session: Box<dyn Session> = Box::new(self.options.connect().await.map_err(fault)?);
        for statement in SESSION {
            session.execute(Statement::new(statement)).await?;
        }
        Ok(session)
    }

    fn pool(&self) -> Arc<dyn AnyPool> {
        Arc::new(
            MySqlPoolOptions::new()
                .max_connections(server::HANDLER_CONNECTIONS)
                .connect_lazy_with(self.options.clone()),
        )
    }

    fn session<'a>(&self, connection: &'a mut AnyConnection) -> Option<&'a mut dyn Session> {
        Some(connection.downcast_mut::<MySqlConnection>()?)
    }

    async fn admit(&self, table: &Arc<Table>, theirs: &mut dyn Session) -> SqlResult<bool> {
        server::admit(table, theirs, "SELECT concat_ws('/', database(), @@hostname, @@port)".into()).await
    }

    /// Binary columns compare names exactly, whatever the database's collation.
    fn schema(&self, table: &str) -> Vec<String> {
        vec![
            format!(
                "CREATE TABLE IF NOT EXISTS {table} (
    id BIGINT AUTO_INCREMENT PRIMARY KEY,
    queue_name VARBINARY(190) NOT NULL,
    priority_rank TINYINT NOT NULL DEFAULT 9,
    available_at BIGINT NOT NULL,
    lease_token BIGINT NOT NULL DEFAULT 0,
    leased_until BIGINT NOT NULL DEFAULT 0,
    headers LONGBLOB NOT NULL,
    body LONGBLOB NOT NULL,
    INDEX {table}_due (queue_name, priority_rank, available_at, id)
) ENGINE = InnoDB"
            ),
            format!(
                "CREATE TABLE IF NOT EXISTS {table}_store (
    entry_key VARBINARY(1024) PRIMARY KEY,
    entry_value LONGBLOB NOT NULL,
    expires_at BIGINT NOT NULL,
    INDEX {table}_store_expiry (expires_at)
) ENGINE = InnoDB"
            ),
        ]
    }

    fn insert_or_skip(&self, into_values: &str) -> String {
        format!("INSERT IGNORE INTO {into_values}")
    }

    fn by_due(&self, table: &str) -> String {
        format!("{table} FORCE INDEX ({table}_due)")
    }

    /// A scan of a small table would wait for rows that other workers have locked.
    fn by_id(&self, table: &str) -> String {
        format!("{table} FORCE INDEX (PRIMARY)")
    }

    fn delete_by_id(&self, table: &str) -> String {
        format!("DELETE {table} FROM {}", self.by_id(table))
    }

    fn id_among(&self, ids: &[i64]) -> (String, Option<Param<'static>>) {
        (format!("id IN ({})", format!("{ids:?}").trim_matches(['[', ']'])), None)
    }

    async fn claim(&self, queue: &SqlQueue, request: &ClaimRequest) -> SqlResult<Claim> {
        let mut link = queue.table.database.writer().await?;
        // A locking read would lock every deleted row that InnoDB has yet to purge. A plain one finds where to start.
        let first = format!("SELECT priority_rank, available_at, id {}", ClaimRequest::candidates(queue, ""));
        let read = |row: &dyn Row| Ok([row.int(0)?, row.int(1)?, row.int(2)?]);
        let Some([rank, due, id]) =
            link.session().fetch(request.of_one().bind(Statement::new(first), queue), read).await?.pop()
        else {
            return Ok(Claim::default());
        };
        let onward = format!(
            "AND (priority_rank > {rank} OR priority_rank = {rank} AND (available_at > {due} OR available_at = {due} AND id >= {id}))"
        );
        let select =
            format!("SELECT id, length(body) {} FOR UPDATE SKIP LOCKED", ClaimRequest::candidates(queue, &onward));
        link.begin().await?;
        let candidates = link.session().fetch(request.bind(Statement::new(select), queue), id_and_size).await?;
        let claim = request.lease(queue, &mut link, &candidates).await?;
        link.commit().await.map(|()| claim)
    }
}

driver!(sqlx::MySql, MySqlConnection, MySqlRow);

impl SqlDriver for sqlx::MySql {
    fn dialect(options: &MySqlConnectOptions) -> Box<dyn Dialect> {
        Box::new(MySql { options: options.clone().disable_statement_logging() })
    }

    fn fault(error: sqlx::Error) -> Fault {
        fault(error)
    }
}

/// Statements go as text, with each string in hexadecimal: lists of ids never recur, and preparing takes a
/// round trip. The exception is an insert that is large, or of a common size. A server allows few prepared
/// statements in all, so only those of a common size are kept.
fn start<'c>(
    connection: &'c mut MySqlConnection,
    Statement { sql, params }: Statement<'_>,
) -> Results<'c, sqlx::MySql> {
    let is_common = params.len() <= 48 || params.len() >= TRAITS.insert_rows * 6;
    let literal = |param: &Param<'_>| match param {
        Param::Int(number) => Some(number.to_string()),
        Param::Text(text) if text.len() <= 64 << 10 => Some(format!("_utf8mb4 X'{}'", hex::encode(&**text))),
        Param::Bytes(bytes) if !is_common && bytes.len() <= 1024 => Some(format!("X'{}'", hex::encode(bytes))),
        _ => None,
    };
    if let Some(literals) = params.iter().map(literal).collect::<Option<Vec<_>>>() {
        let parts = sql.split('?').zip(literals.iter().map(String::as_str).chain([""]));
        return connection.fetch_many(AssertSqlSafe(parts.flat_map(|(part, value)| [part, value]).collect::<String>()));
    }
    connection
        .fetch_many(params.into_iter().fold(sqlx::query(AssertSqlSafe(sql)).persistent(is_common), Param::bind_to))
}

fn fault(error: sqlx::Error) -> Fault {
    let answer = error.as_database_error().and_then(|answer| answer.try_downcast_ref::<MySqlDatabaseError>());
    let Some(answer) = answer else { return server::client_fault(error) };
    // https://mariadb.com/kb/en/mariadb-error-code-reference/
    match (answer.number(), answer.code().and_then(|state| state.get(..2)).unwrap_or_default()) {
        (1205 | 1213, _) => Fault::Contended,
        (1146, _) => Fault::MissingTable,
        (1153 | 1105 | 3819, _) => BackendError::refused(answer.message()).into(),
        // The text of these quotes values.
        (number, "22" | "23" | "45") => {
            BackendError::refused(format!("the server refused a row, with error {number}")).into()
        }
        (1203 | 1226 | 1461, _) => BackendError::unavailable(answer.message()).into(),
        (_, "28" | "3D" | "42") => BackendError::misconfigured(answer.message()).into(),
        _ => BackendError::unavailable(answer.message()).into(),
    }
}
