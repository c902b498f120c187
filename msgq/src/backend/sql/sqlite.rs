//! SQLite, in WAL mode with every commit synced.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteRow, SqliteSynchronous};
use sqlx::{AssertSqlSafe, ConnectOptions, Executor, SqliteConnection};

use super::dialect::{Dialect, Traits};
use super::queue::SqlQueue;
use super::receiver::ClaimRequest;
use super::session::{Fault, Param, Results, Row, Session, SqlResult, Statement, driver};
use super::shared::Layout;
use super::transactions::{AnyPool, SqlDriver};
use super::{Table, rows};
use crate::transport::{AnyConnection, BackendError, Claim, Delivery, InvalidSetting, TransportSettings};

const TRAITS: Traits = Traits {
    now: "CAST(round(unixepoch('subsec') * 1000) AS INTEGER)",
    // A deferred transaction that has read cannot wait for the write lock.
    begin: "BEGIN IMMEDIATE",
    reads_in_transaction: false,
    has_one_writer: true,
    uses_bookmarks: false,
    schema_lock: None,
    durability: None,
    symfony: Layout {
        id: "INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL",
        text: "CLOB",
        time: "DATETIME",
        inline_indexes: None,
        locking: "",
    },
    // Each row count is a statement of its own in the cache.
    insert_rows: 128,
    overlapping_inserts: 0,
    poll: Duration::from_millis(25),
};

pub(super) struct Sqlite {
    options: SqliteConnectOptions,
}

impl Sqlite {
    pub fn from_settings(settings: &mut TransportSettings) -> Result<Self, InvalidSetting> {
        let create = settings.take_with("mode", |mode| match mode {
            "rwc" | "rw" => Ok(mode == "rwc"),
            _ => Err("expected `rwc` or `rw`".into()),
        })?;
        let path = crate::transport::decoded(settings.dsn.location());
        if matches!(path.trim_start_matches('/'), "" | ":memory:") {
            return Err(
                "SQLite needs a file, as in `sqlite://var/msgq.db`; for a queue in memory use `in-memory://`".into()
            );
        }
        let path: PathBuf = std::path::absolute(&*path).map_err(|why| format!("bad SQLite path: {why}"))?;
        Ok(Self { options: SqliteConnectOptions::new().filename(path).create_if_missing(create.unwrap_or(true)) })
    }

    fn durable(&self) -> SqliteConnectOptions {
        let options = self.options.clone().journal_mode(SqliteJournalMode::Wal);
        options.synchronous(SqliteSynchronous::Full).disable_statement_logging()
    }
}

#[async_trait]
impl Dialect for Sqlite {
    fn identity(&self) -> String {
        let path = self.options.get_filename();
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        format!("sqlite:{}", path.components().collect::<PathBuf>().display())
    }

    fn traits(&self) -> &'static Traits {
        &TRAITS
    }

    async fn connect(&self) -> SqlResult<Box<dyn Session>> {
        let path = self.options.get_filename();
        let cannot_open =
            |why: &dyn std::fmt::Display| BackendError::misconfigured(format!("cannot open {}: {why}", path.display()));
        if let Some(folder) = path.parent() {
            std::fs::create_dir_all(folder).map_err(|why| cannot_open(&why))?;
        }
        let options = (self.durable())
            // SQLite's own waits grow to 100 ms, and starve a process. `Table::run` waits instead.
            .busy_timeout(Duration::ZERO)
            .statement_cache_capacity(256);
        match options.connect().await.map_err(fault) {
            Ok(connection) => Ok(Box::new(connection)),
            Err(Fault::Other(why)) => Err(cannot_open(&why).into()),
            Err(fault) => Err(fault),
        }
    }

    fn pool(&self) -> Arc<dyn AnyPool> {
        let options = self.durable().busy_timeout(Duration::from_secs(30));
        Arc::new(SqlitePoolOptions::new().max_connections(1).connect_lazy_with(options))
    }

    fn session<'a>(&self, connection: &'a mut AnyConnection) -> Option<&'a mut dyn Session> {
        Some(connection.downcast_mut::<SqliteConnection>()?)
    }

    /// All on their connection, which may hold the lock that ours would wait for.
    async fn admit(&self, table: &Arc<Table>, theirs: &mut dyn Session) -> SqlResult<bool> {
        let select = Statement::new("SELECT file FROM pragma_database_list WHERE name = 'main'");
        let their_file = theirs.fetch(select, |row| row.text(0)).await?.pop().unwrap_or_default();
        // A database in memory has no file, on either side. Nor has a DSN's before its first use, but that path is absolute.
        let our_file = self.options.get_filename();
        let ours = std::fs::canonicalize(our_file).ok().or_else(|| our_file.is_absolute().then(|| our_file.into()));
        if std::fs::canonicalize(their_file).ok() != ours {
            return Ok(false);
        }
        table.ensure_in(theirs).await.map(|()| true)
    }

    fn is_astir(&self) -> bool {
        let mut log = self.options.get_filename().as_os_str().to_owned();
        log.push("-wal");
        let quiet_for = || std::fs::metadata(log).ok()?.modified().ok()?.elapsed().ok();
        quiet_for().is_none_or(|time| time < TRAITS.poll * 5)
    }

    fn by_due(&self, table: &str) -> String {
        format!("{table} INDEXED BY {table}_due")
    }

    fn schema(&self, table: &str) -> Vec<String> {
        vec![
            // Without AUTOINCREMENT an id could come back, and a listed receipt would name another message.
            format!(
                "CREATE TABLE IF NOT EXISTS {table} (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    queue_name TEXT NOT NULL,
    priority_rank INTEGER NOT NULL DEFAULT 9,
    available_at INTEGER NOT NULL,
    lease_token INTEGER NOT NULL DEFAULT 0,
    leased_until INTEGER NOT NULL DEFAULT 0,
    headers TEXT NOT NULL,
    body BLOB NOT NULL
)"
            ),
            format!("CREATE INDEX IF NOT EXISTS {table}_due ON {table} (queue_name, priority_rank, available_at)"),
            format!(
                "CREATE TABLE IF NOT EXISTS {table}_store (
    entry_key TEXT PRIMARY KEY,
    entry_value TEXT NOT NULL,
    expires_at INTEGER NOT NULL
) WITHOUT ROWID"
            ),
            format!("CREATE INDEX IF NOT EXISTS {table}_store_expiry ON {table}_store (expires_at)"),
        ]
    }

    fn id_among(&self, ids: &[i64]) -> (String, Option<Param<'static>>) {
        ("id IN (SELECT value FROM json_each(?))".into(), Some(format!("{ids:?}").into()))
    }

    /// Each row would cross from the connection's thread by itself, which costs more than reading it.
    /// So they come as one: the numbers as JSON, and the headers and bodies end to end.
    async fn deliveries(&self, session: &mut dyn Session, rows: Statement<'_>) -> SqlResult<Vec<Delivery>> {
        let numbers = "json_array(id, lease_token, priority_rank, CAST(available_at AS INTEGER), octet_length(headers), octet_length(body))";
        let sql =
            format!("SELECT json_group_array({numbers}), coalesce(group_concat(headers || body, ''), '') {}", rows.sql);
        let unpack = |row: &dyn Row| {
            let numbers: Vec<(i64, i64, i64, i64, usize, usize)> =
                serde_json::from_slice(row.bytes(0)?).map_err(|_| damaged())?;
            let mut bytes = row.bytes(1)?;
            let delivery = |(id, token, rank, due, headers, body)| {
                Some(rows::delivery([id, token, rank, due], bytes.split_off(..headers)?, bytes.split_off(..body)?))
            };
            numbers.into_iter().map(delivery).collect::<Option<Vec<_>>>().ok_or_else(damaged)
        };
        Ok(session.fetch(Statement { sql, ..rows }, unpack).await?.pop().unwrap_or_default())
    }

    async fn claim(&self, queue: &SqlQueue, request: &ClaimRequest) -> SqlResult<Claim> {
        let candidates = format!("SELECT id, length(body) AS size {}", ClaimRequest::candidates(queue, ""));
        let select = format!("SELECT json_group_array(json_array(id, size)) FROM ({candidates})");
        let mut link = queue.table.database.writer().await?;
        link.begin().await?;
        let parse = |row: &dyn Row| serde_json::from_slice::<Vec<_>>(row.bytes(0)?).map_err(|_| damaged());
        let candidates = link.session().fetch(request.bind(Statement::new(select), queue), parse).await?.concat();
        let claim = request.lease(queue, &mut link, &candidates).await?;
        link.commit().await.map(|()| claim)
    }
}

driver!(sqlx::Sqlite, SqliteConnection, SqliteRow);

impl SqlDriver for sqlx::Sqlite {
    const BEGIN: &'static str = TRAITS.begin;

    fn dialect(options: &SqliteConnectOptions) -> Box<dyn Dialect> {
        Box::new(Sqlite { options: options.clone() })
    }

    fn fault(error: sqlx::Error) -> Fault {
        fault(error)
    }
}

fn start<'c>(connection: &'c mut SqliteConnection, statement: Statement<'_>) -> Results<'c, sqlx::Sqlite> {
    connection.fetch_many(statement.params.into_iter().fold(sqlx::query(AssertSqlSafe(statement.sql)), Param::bind_to))
}

fn damaged() -> Fault {
    BackendError::misconfigured("the messages table has values of the wrong type, or the database is not in UTF-8")
        .into()
}

fn fault(error: sqlx::Error) -> Fault {
    let Some(answer) = error.as_database_error() else { return BackendError::unavailable(error).into() };
    let primary_code = answer.code().and_then(|code| code.parse::<u32>().ok()).unwrap_or(0) & 0xff;
    let text = answer.message();
    // https://sqlite.org/rescode.html
    match primary_code {
        5 | 6 | 15 => Fault::Contended,
        1 if text.starts_with("no such table") => Fault::MissingTable,
        18 | 19 => BackendError::refused(text).into(),
        1 | 3 | 8 | 14 | 26 => BackendError::misconfigured(text).into(),
        _ => BackendError::unavailable(text).into(),
    }
}
