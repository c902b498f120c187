//! One queue in a table: storing and counting.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Notify;

use super::browser::SqlBrowser;
use super::receiver::SqlReceiver;
use super::session::{Row, Session, SqlResult, Statement};
use super::{Table, shared};
use crate::transport::{
    AnyConnection, BackendError, BackendErrorKind, BackendResult, Browser, Capabilities, Inbox, InvalidSetting, Io,
    Limit, Outgoing, REPLY_PREFIX, Receiver, Stats, Transport, TransportSettings,
};

const DEFAULT_LEASE: Duration = Duration::from_secs(30);
/// With one largest message on top, a statement still fits MariaDB's default packet.
const INSERT_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub(super) struct QueueOptions {
    pub lease: Duration,
    pub use_notify: bool,
}

impl Default for QueueOptions {
    fn default() -> Self {
        Self { lease: DEFAULT_LEASE, use_notify: true }
    }
}

impl QueueOptions {
    pub fn take(settings: &mut TransportSettings) -> Result<Self, InvalidSetting> {
        // Symfony's knobs for finding due messages. A worker here wakes when one is due.
        for option in ["check_delayed_interval", "get_notify_timeout"] {
            settings.take(option);
        }
        Ok(Self { lease: settings.take_lease()?, use_notify: settings.take_bool("use_notify")?.unwrap_or(true) })
    }
}

#[derive(Clone)]
pub(super) struct SqlQueue {
    pub table: Arc<Table>,
    pub name: Arc<str>,
    pub options: QueueOptions,
    /// Raised when this process makes a message available.
    pub signal: Arc<Notify>,
}

/// Leaves room in the column for the suffixes of failure queues.
pub(super) fn check_name(name: &str) -> Result<String, String> {
    let is_valid = (1..=160).contains(&name.len()) && !name.contains(char::is_control);
    if is_valid { Ok(name.into()) } else { Err("expected a name of 1 to 160 bytes".into()) }
}

impl SqlQueue {
    pub fn new(table: &Arc<Table>, name: &str, options: QueueOptions) -> Self {
        let signal = table.database.signal(&table.name, name);
        Self { table: Arc::clone(table), name: name.into(), options, signal }
    }

    pub fn of(transport: &dyn Transport) -> Option<&Self> {
        (transport as &dyn Any).downcast_ref()
    }

    /// How many of the messages the next statement takes.
    fn first_chunk(&self, messages: &[&Outgoing]) -> usize {
        let limit = Limit { count: self.table.dialect().traits().insert_rows, bytes: INSERT_BYTES };
        limit.admits(messages.iter().map(|message| message.encoded.size()))
    }

    /// Inserts rows, with more than one statement if there are many.
    pub async fn insert(&self, session: &mut dyn Session, mut messages: &[&Outgoing]) -> SqlResult<()> {
        while let Some(chunk @ [_, ..]) = messages.split_off(..self.first_chunk(messages)) {
            if self.table.is_shared {
                shared::insert(self, session, chunk).await?;
                continue;
            }
            let rows = chunk.iter().map(|&message| message.into()).collect();
            session.execute(self.table.dialect().insert(self, rows)).await?;
        }
        Ok(())
    }

    /// Stores all of the messages or none.
    async fn store(&self, messages: &[Outgoing]) -> BackendResult<()> {
        let messages: Vec<_> = messages.iter().collect();
        let store = || async {
            let mut link = self.table.database.writer().await?;
            if messages.len() > self.first_chunk(&messages) {
                link.begin().await?;
            }
            self.insert(&mut link, &messages).await?;
            link.commit().await
        };
        self.table.run(store).await?;
        self.signal.notify_waiters();
        Ok(())
    }
}

#[async_trait]
impl Transport for SqlQueue {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            priorities: !self.table.is_shared,
            lateness: Duration::from_secs(self.table.is_shared.into()),
            transactions: true,
            overlapping_sends: self.table.dialect().traits().overlapping_inserts,
            lease: Some(self.options.lease),
            ..Capabilities::default()
        }
    }

    async fn send(&self, messages: &[Outgoing]) -> Vec<BackendResult<()>> {
        match self.store(messages).await {
            // Halving finds the refused message, so that it fails only its own caller.
            Err(error) if error.kind() == BackendErrorKind::Refused && messages.len() > 1 => {
                let (first, second) = messages.split_at(messages.len() / 2);
                [self.send(first).await, self.send(second).await].concat()
            }
            result => vec![result; messages.len()],
        }
    }

    async fn send_in(&self, connection: &mut AnyConnection, messages: &[Outgoing]) -> BackendResult<()> {
        let elsewhere =
            || BackendError::misconfigured("the transaction is on another database, so the message cannot join it");
        let session = self.table.join(connection).await?.ok_or_else(elsewhere)?;
        Io::in_time(self.insert(session, &Vec::from_iter(messages))).await?.map_err(|fault| self.table.error(fault))
    }

    fn receiver(&self) -> Box<dyn Receiver> {
        if self.table.is_shared {
            Box::new(shared::SharedReceiver::new(self.clone()))
        } else {
            Box::new(SqlReceiver::new(self.clone()))
        }
    }

    async fn setup(&self) -> BackendResult<()> {
        self.table.create().await
    }

    fn schema(&self) -> Vec<String> {
        self.table.schema()
    }

    async fn check(&self) -> BackendResult<Vec<String>> {
        self.table.exists().await?;
        let (database, mut warnings) = (&self.table.database, Vec::new());
        if let Some(select) = self.table.dialect().traits().durability {
            warnings = database
                .read(Statement::new(select), |row| row.text(0))
                .await
                .map_err(|fault| self.table.error(fault))?;
        }
        let theirs =
            Statement::new(format!("SELECT id FROM {} WHERE queue_name = ? LIMIT 1", shared::TABLE)).bind(&*self.name);
        if !self.table.is_shared && database.read(theirs, |row| row.int(0)).await.is_ok_and(|rows| !rows.is_empty()) {
            warnings.push(format!(
                "`{}` has rows for this queue, which it does not read; set `serializer: symfony`",
                shared::TABLE
            ));
        }
        Ok(warnings)
    }

    async fn ping(&self) -> BackendResult<()> {
        self.table.run(|| self.table.database.read(Statement::new("SELECT 1"), |_| Ok(()))).await.map(drop)
    }

    async fn stats(&self) -> BackendResult<Stats> {
        if self.table.is_shared {
            return self.table.run(|| shared::stats(self)).await;
        }
        let ready = "available_at <= now AND leased_until <= now";
        let sql = format!(
            "SELECT count(CASE WHEN {ready} THEN 1 END), count(CASE WHEN leased_until > now THEN 1 END), count(*), \
                    max(CASE WHEN {ready} THEN now - available_at END) \
             FROM (SELECT {} AS now) AS clock CROSS JOIN {} WHERE queue_name = ?",
            self.table.now(),
            self.table.name,
        );
        let read = |row: &dyn Row| {
            let [ready, in_flight, all, age] =
                [row.int(0)?, row.int(1)?, row.int(2)?, row.int(3)?].map(i64::unsigned_abs);
            let (delayed, oldest_age) = (Some(all - ready - in_flight), Some(Duration::from_millis(age)));
            Ok(Stats { ready: Some(ready), delayed, in_flight: Some(in_flight), oldest_age })
        };
        let count = || self.table.database.read(Statement::new(&sql).bind(&*self.name), read);
        Ok(self.table.run(count).await?.pop().unwrap_or_default())
    }

    fn browse(&self) -> Option<Box<dyn Browser>> {
        Some(Box::new(SqlBrowser::new(self.clone())))
    }

    fn failure_queue(&self) -> Option<Arc<dyn Transport>> {
        Some(Arc::new(Self::new(&self.table, &format!("{}_failed", self.name), self.options)))
    }

    fn reply_queue(&self, address: &str) -> Option<Arc<dyn Transport>> {
        check_name(address).ok().filter(|address| address.starts_with(REPLY_PREFIX) && !self.table.is_shared)?;
        super::store::sweep_now_and_then(&self.table);
        Some(Arc::new(Self::new(&self.table, address, self.options)))
    }

    fn inbox(&self) -> Option<Arc<Inbox>> {
        Inbox::on(self)
    }

    fn commits_with(&self, other: &dyn Transport) -> bool {
        Self::of(other).is_some_and(|other| Arc::ptr_eq(&self.table.database, &other.table.database))
    }

    fn is_same_queue(&self, other: &dyn Transport) -> bool {
        Self::of(other).is_some_and(|other| Arc::ptr_eq(&self.signal, &other.signal))
    }
}
