//! PostgreSQL.

mod listener;
mod pooler;

use std::any::Any;
use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgRow};
use sqlx::{AssertSqlSafe, ConnectOptions, Executor, PgConnection};
use tokio::sync::OnceCell;

use super::dialect::{Dialect, Traits};
use super::queue::SqlQueue;
use super::receiver::ClaimRequest;
use super::rows::{self, DELIVERY, NewRow, millis};
use super::session::{Fault, Param, Results, Session, SqlResult, Statement, driver};
use super::shared::Layout;
use super::transactions::{AnyPool, SqlDriver};
use super::{Table, server};
use crate::transport::{AnyConnection, BackendError, Claim, InvalidSetting, TransportSettings};

const TRAITS: Traits = Traits {
    // As a subquery it is worked out once, not for each row.
    now: "(SELECT floor(extract(epoch FROM statement_timestamp()) * 1000)::bigint)",
    // A queue's statistics are nearly always stale, and a plan made for an empty table is up to a
    // hundred times slower on a full one. These leave the planner one choice. They are `LOCAL`, so
    // that no pooler can hand them on to the application.
    begin: "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; \
            SET LOCAL enable_sort = off; SET LOCAL jit = off; SET LOCAL plan_cache_mode = force_generic_plan; \
            SET LOCAL idle_in_transaction_session_timeout = '10s'",
    reads_in_transaction: true,
    has_one_writer: false,
    uses_bookmarks: true,
    // Whoever waited for the lock would log a notice for each table that is there by then.
    schema_lock: Some("SET LOCAL client_min_messages = warning; SELECT pg_advisory_xact_lock(hashtext('msgq schema'))"),
    durability: Some(
        "SELECT name || ' is off, so ' || CASE name WHEN 'autovacuum' THEN 'the table of messages grows without end' \
         ELSE 'a crash can lose messages' END FROM pg_settings \
         WHERE name IN ('fsync', 'synchronous_commit', 'autovacuum') AND setting = 'off'",
    ),
    symfony: Layout {
        id: "BIGSERIAL PRIMARY KEY",
        text: "TEXT",
        time: "TIMESTAMP(0)",
        inline_indexes: None,
        locking: "FOR UPDATE SKIP LOCKED",
    },
    insert_rows: 4096,
    overlapping_inserts: 0,
    poll: Duration::from_millis(250),
};

const OPTIONS: &[(&str, &str)] = &[
    ("sslmode", "sslmode"),
    ("ssl-mode", "sslmode"),
    ("sslrootcert", "sslrootcert"),
    ("sslcert", "sslcert"),
    ("sslkey", "sslkey"),
    ("host", "host"),
    ("port", "port"),
    ("dbname", "dbname"),
    ("user", "user"),
    ("password", "password"),
    ("application_name", "application_name"),
    ("options", "options"),
];

pub(super) struct Postgres {
    options: PgConnectOptions,
    has_probed: OnceCell<()>,
    listeners: listener::Listeners,
}

impl Postgres {
    pub fn from_settings(settings: &mut TransportSettings) -> Result<Self, InvalidSetting> {
        server::connect_options("postgres", settings, OPTIONS).map(Self::new)
    }

    fn new(options: PgConnectOptions) -> Self {
        // PgBouncer refuses `extra_float_digits` by default, and msgq reads no floats.
        let options = options.extra_float_digits(None).statement_cache_capacity(100).disable_statement_logging();
        Self { options, has_probed: OnceCell::new(), listeners: listener::Listeners::default() }
    }
}

#[async_trait]
impl Dialect for Postgres {
    fn identity(&self) -> String {
        format!("{:?}", self.options)
    }

    fn traits(&self) -> &'static Traits {
        &TRAITS
    }

    async fn connect(&self) -> SqlResult<Box<dyn Session>> {
        let mut connection = self.options.connect().await.map_err(fault)?;
        let probe = async { pooler::probe(&mut connection, &mut self.options.connect().await.map_err(fault)?).await };
        self.has_probed.get_or_try_init(|| probe).await?;
        Ok(Box::new(connection))
    }

    fn pool(&self) -> Arc<dyn AnyPool> {
        Arc::new(
            PgPoolOptions::new().max_connections(server::HANDLER_CONNECTIONS).connect_lazy_with(self.options.clone()),
        )
    }

    fn session<'a>(&self, connection: &'a mut AnyConnection) -> Option<&'a mut dyn Session> {
        Some(connection.downcast_mut::<PgConnection>()?)
    }

    async fn admit(&self, table: &Arc<Table>, theirs: &mut dyn Session) -> SqlResult<bool> {
        let place = format!(
            "current_database(), extract(epoch FROM pg_postmaster_start_time()), to_regclass('{}')::oid",
            table.name
        );
        server::admit(table, theirs, format!("SELECT concat_ws('/', {place})")).await
    }

    fn schema(&self, table: &str) -> Vec<String> {
        vec![
            // Half-empty pages let a claim update a row in place. Vacuum must not wait for a fifth of
            // the rows to die, when most of them are not yet due.
            format!(
                "CREATE TABLE IF NOT EXISTS {table} (
    id BIGSERIAL PRIMARY KEY,
    queue_name TEXT COLLATE \"C\" NOT NULL,
    priority_rank BIGINT NOT NULL DEFAULT 9,
    available_at BIGINT NOT NULL,
    lease_token BIGINT NOT NULL DEFAULT 0,
    leased_until BIGINT NOT NULL DEFAULT 0,
    headers TEXT NOT NULL,
    body BYTEA NOT NULL
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000)"
            ),
            // The condition keeps statements that name only ids off this index. Once a vacuum has found the
            // table empty, the planner would as soon read all of it for each id as use the primary key.
            format!(
                "CREATE INDEX IF NOT EXISTS {table}_due ON {table} (queue_name, priority_rank, available_at, id) \
                 WHERE queue_name IS NOT NULL"
            ),
            format!(
                "CREATE TABLE IF NOT EXISTS {table}_store (
    entry_key TEXT COLLATE \"C\" PRIMARY KEY,
    entry_value TEXT NOT NULL,
    expires_at BIGINT NOT NULL
)"
            ),
            format!("CREATE INDEX IF NOT EXISTS {table}_store_expiry ON {table}_store (expires_at)"),
        ]
    }

    /// One statement for any number of rows, and one notification for all of them.
    fn insert<'a>(&self, queue: &'a SqlQueue, rows: Vec<NewRow<'a>>) -> Statement<'a> {
        let (table, columns, now) = (&queue.table.name, NewRow::COLUMNS, TRAITS.now);
        let insert = format!(
            "INSERT INTO {table} ({columns}) SELECT ?, rank, due + is_relative * {now}, headers, body \
             FROM unnest(?, ?, ?, ?, ?) AS new (rank, due, is_relative, headers, body)"
        );
        let ints = |column: fn(&NewRow<'_>) -> i64| Param::Ints(rows.iter().map(column).collect());
        let statement = Statement::new(insert).bind(&*queue.name);
        let statement =
            statement.bind(ints(|row| row.rank)).bind(ints(|row| row.due)).bind(ints(|row| row.is_relative));
        let (headers, bodies) = rows.into_iter().map(|row| (row.headers, row.body)).unzip();
        let statement = statement.bind(Param::Texts(headers)).bind(Param::Blobs(bodies));
        if !queue.options.use_notify {
            return statement;
        }
        Statement { sql: format!("WITH stored AS ({}) SELECT pg_notify('{table}', ?)", statement.sql), ..statement }
            .bind(&*queue.name)
    }

    fn notify<'a>(&self, queue: &'a SqlQueue) -> Option<Statement<'a>> {
        queue
            .options
            .use_notify
            .then(|| Statement::new("SELECT pg_notify(?, ?)").bind(&*queue.table.name).bind(&*queue.name))
    }

    fn id_among(&self, ids: &[i64]) -> (String, Option<Param<'static>>) {
        ("id = ANY(?)".into(), Some(Param::Ints(ids.to_vec())))
    }

    /// The index is probed once for each priority. `id IN (SELECT .. LIMIT ..)` would be wrong here:
    /// the planner may run that subquery again for each row, and claim them all.
    ///
    /// A row that changed just before it was locked has a `ctid` that the update cannot see, and stays for the next claim.
    async fn claim(&self, queue: &SqlQueue, request: &ClaimRequest) -> SqlResult<Claim> {
        let (table, now) = (&queue.table.name, TRAITS.now);
        let sql = format!(
            "WITH locked AS (
                SELECT due.* FROM generate_series(0::bigint, 9) AS rank CROSS JOIN LATERAL (
                    SELECT ctid AS place, lease_token AS old_token, length(body) AS size FROM {table}
                    WHERE (available_at, id) > (CASE rank WHEN ? THEN ? ELSE {} END, ?)
                    AND queue_name = ? AND priority_rank = rank AND available_at <= {now} AND leased_until <= {now} - ?
                    ORDER BY available_at, id LIMIT ? FOR UPDATE SKIP LOCKED
                ) AS due LIMIT ?
            ), admitted AS MATERIALIZED (
                SELECT * FROM (SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) AS total FROM locked) AS sized
                WHERE total - size < ?
            )
            UPDATE {table} SET lease_token = ?, leased_until = {now} + ? FROM admitted WHERE ctid = place
            RETURNING {}",
            -i64::MAX,
            DELIVERY.replace("lease_token", "old_token"),
        );
        let [count, bytes] =
            [request.limit.count, request.limit.bytes].map(|limit| i64::try_from(limit).unwrap_or(i64::MAX));
        let statement = request.after.unwrap_or([-1; 3]).into_iter().fold(Statement::new(sql), Statement::bind);
        let statement = request
            .bind(statement, queue)
            .bind(count)
            .bind(bytes)
            .bind(request.token)
            .bind(millis(queue.options.lease));

        let mut link = queue.table.database.writer().await?;
        link.begin().await?;
        let mut deliveries = link.session().fetch(statement, rows::read).await?;
        link.commit().await?;
        deliveries.sort_by_key(|delivery| (Reverse(delivery.priority), delivery.due_at, delivery.receipt.message));
        let size: usize = deliveries.iter().map(|delivery| delivery.encoded.body.len()).sum();
        Ok(Claim { more: deliveries.len() == request.limit.count || size >= request.limit.bytes, deliveries })
    }

    fn listen(&self, table: &Arc<Table>) -> Option<Arc<dyn Any + Send + Sync>> {
        Some(self.listeners.join(&self.options, table))
    }
}

driver!(sqlx::Postgres, PgConnection, PgRow);

impl SqlDriver for sqlx::Postgres {
    fn dialect(options: &PgConnectOptions) -> Box<dyn Dialect> {
        Box::new(Postgres::new(options.clone()))
    }

    fn fault(error: sqlx::Error) -> Fault {
        fault(error)
    }
}

fn start<'c>(
    connection: &'c mut PgConnection,
    Statement { sql, params }: Statement<'_>,
) -> Results<'c, sqlx::Postgres> {
    // A prepared statement cannot hold several, and a simple one gives its rows as text.
    if params.is_empty() && !sql.starts_with("SELECT") {
        return connection.fetch_many(AssertSqlSafe(sql));
    }
    let mut parts = sql.split('?');
    let head = parts.next().unwrap_or_default().to_owned();
    let sql = parts.zip(1..).fold(head, |sql, (part, number)| sql + &format!("${number}") + part);
    connection.fetch_many(params.into_iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, param| match param {
        Param::Int(value) => query.bind(value),
        Param::Text(value) => query.bind(&*value),
        Param::Bytes(value) => query.bind(value),
        Param::Ints(values) => query.bind(values),
        Param::Texts(values) => query.bind(values),
        Param::Blobs(values) => query.bind(values),
    }))
}

/// Keeps only the message of a server's error, because its detail quotes rows.
fn fault(error: sqlx::Error) -> Fault {
    let Some(answer) = error.as_database_error() else { return server::client_fault(error) };
    let (code, text) = (answer.code().unwrap_or_default(), answer.message());
    // https://www.postgresql.org/docs/current/errcodes-appendix.html
    match (&*code, code.get(..2).unwrap_or_default()) {
        ("40001" | "40P01" | "55P03", _) => Fault::Contended,
        ("42P01", _) => Fault::MissingTable,
        ("42P05" | "26000", _) => pooler::untracked(text),
        (_, "22" | "23" | "54" | "P0") => BackendError::refused(text).into(),
        (_, "28" | "3D" | "3F" | "42") => BackendError::misconfigured(text).into(),
        _ => BackendError::unavailable(text).into(),
    }
}
