//! A queue in Symfony's `messenger_messages`, claimed as PHP's workers claim.
//!
//! That table has one column for a claim, `delivered_at`, in whole seconds. Its value is the token:
//! a takeover always writes a later one. An odd second marks a message that runs alone.

use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use tokio::sync::Mutex;

use super::queue::SqlQueue;
use super::rows::{self, NewRow};
use super::session::{Row, Session, SqlResult, Statement};
use super::settle::{self, Change};
use crate::serializer::Symfony;
use crate::transport::{
    BackendResult, Claim, Company, Delivery, Limit, Outgoing, Receipt, Receiver, Settled, Settlement, Stats,
};

pub(super) const TABLE: &str = "messenger_messages";

/// The types of Symfony's columns on one database, and what goes with its table.
pub(super) struct Layout {
    pub id: &'static str,
    pub text: &'static str,
    pub time: &'static str,
    /// Ends the column list.
    pub inline_indexes: Option<&'static str>,
    pub locking: &'static str,
}

pub(super) fn schema(table: &str, Layout { id, text, time, inline_indexes, .. }: &Layout) -> Vec<String> {
    let create = format!(
        "CREATE TABLE IF NOT EXISTS {table} (
    id {id},
    body {text} NOT NULL,
    headers {text} NOT NULL,
    queue_name VARCHAR(190) NOT NULL,
    created_at {time} NOT NULL,
    available_at {time} NOT NULL,
    delivered_at {time} DEFAULT NULL{}
)",
        inline_indexes.unwrap_or_default()
    );
    let columns = ["queue_name", "available_at", "delivered_at"].into_iter().filter(|_| inline_indexes.is_none());
    std::iter::once(create)
        .chain(columns.map(|column| format!("CREATE INDEX IF NOT EXISTS {table}_{column} ON {table} ({column})")))
        .collect()
}

/// A literal that all three databases read, in UTC.
pub(super) fn datetime(second: i64) -> String {
    Timestamp::from_second(second.max(0)).unwrap_or(Timestamp::MAX).strftime("'%F %T'").to_string()
}

fn second(row: &dyn Row, column: usize) -> SqlResult<i64> {
    // A NULL comes as an empty text. PHP's mark for a finished row on MySQL is past the last timestamp.
    let text = row.text(column)?;
    Ok(if text.trim().is_empty() {
        0
    } else {
        format!("{}Z", text.trim()).parse().map_or(i64::MAX, Timestamp::as_second)
    })
}

fn as_text(column: &str) -> String {
    format!("coalesce(CAST({column} AS CHAR(19)), '')")
}

/// The database's clock, in milliseconds.
async fn now(queue: &SqlQueue, session: &mut dyn Session) -> SqlResult<i64> {
    Ok(session.fetch_int(Statement::new(format!("SELECT {}", queue.table.now()))).await?.unwrap_or(0))
}

/// A token may be a second behind its claim, and is cut to the second, so two more have to pass.
fn is_free(queue: &SqlQueue, now: i64) -> String {
    format!(
        "(delivered_at IS NULL OR delivered_at < {})",
        datetime((now - rows::millis(queue.options.lease)) / 1000 - 1)
    )
}

fn is_ready(queue: &SqlQueue, now: i64) -> String {
    format!("queue_name = ? AND available_at <= {} AND {}", datetime(now / 1000), is_free(queue, now))
}

fn token(now: i64, company: Company) -> i64 {
    now / 1000 - (now / 1000 + i64::from(company == Company::Alone)) % 2
}

pub(super) async fn insert(queue: &SqlQueue, session: &mut dyn Session, messages: &[&Outgoing]) -> SqlResult<()> {
    let (now, rows) =
        (now(queue, session).await?, Vec::from_iter(messages.iter().map(|&message| NewRow::from(message))));
    let values = rows.iter().map(|row| {
        let due = if (row.due, row.is_relative) == (0, 1) {
            now / 1000
        } else {
            (row.due + row.is_relative * now + 999) / 1000
        };
        format!("(?, ?, ?, {}, {})", datetime(now / 1000), datetime(due))
    });
    let (table, values) = (&queue.table.name, Vec::from_iter(values).join(", "));
    let statement = Statement::new(format!(
        "INSERT INTO {table} (body, headers, queue_name, created_at, available_at) VALUES {values}"
    ));
    let bind = |statement: Statement<'static>, row: NewRow<'_>| {
        statement
            .bind(String::from_utf8_lossy(row.body).into_owned())
            .bind(Symfony::ascii_json(&row.headers))
            .bind(queue.name.to_string())
    };
    session.execute(rows.into_iter().fold(statement, bind)).await?;
    // PHP's workers wait for this, and a table that msgq made has no trigger to send it.
    if let Some(notify) = queue.table.dialect().notify(queue) {
        session.execute(notify).await?;
    }
    Ok(())
}

/// The start of a statement that changes the rows under one token, up to its `AND`.
pub(super) fn change(queue: &SqlQueue, change: Change, token: i64) -> Statement<'static> {
    let (dialect, table) = (queue.table.dialect(), &queue.table.name);
    let start = match change {
        Change::Delete => dialect.delete_by_id(table),
        Change::Release => format!("UPDATE {} SET delivered_at = NULL", dialect.by_id(table)),
        Change::Renew(to) => format!("UPDATE {} SET delivered_at = {}", dialect.by_id(table), datetime(to)),
    };
    let condition = if token == 0 { "IS NULL".into() } else { format!("= {}", datetime(token)) };
    Statement::new(format!("{start} WHERE delivered_at {condition} AND"))
}

/// As `Dialect::deliveries`.
pub(super) async fn deliveries(session: &mut dyn Session, rows: Statement<'_>) -> SqlResult<Vec<Delivery>> {
    let sql =
        format!("SELECT id, {}, {}, headers, body {}", as_text("delivered_at"), as_text("available_at"), rows.sql);
    let read = |row: &dyn Row| {
        let (token, due) = (second(row, 1)?, second(row, 2)?.saturating_mul(1000));
        let lapsed = (token != 0).then_some(if token % 2 == 1 { Company::Alone } else { Company::Shared });
        Ok(Delivery { lapsed, ..rows::delivery([row.int(0)?, token, 9, due], row.bytes(3)?, row.bytes(4)?) })
    };
    session.fetch(Statement { sql, ..rows }, read).await
}

/// The condition that nobody holds a row.
pub(super) async fn unclaimed(queue: &SqlQueue, session: &mut dyn Session) -> SqlResult<String> {
    Ok(is_free(queue, now(queue, session).await?))
}

pub(super) async fn stats(queue: &SqlQueue) -> SqlResult<Stats> {
    let mut link = queue.table.database.reader().await?;
    let now = now(queue, &mut link).await?;
    let (is_free, is_due) = (is_free(queue, now), format!("available_at <= {}", datetime(now / 1000)));
    let sql = format!(
        "SELECT count(CASE WHEN {is_free} AND {is_due} THEN 1 END), count(CASE WHEN {is_free} THEN 1 END), count(*), {} \
         FROM {} WHERE queue_name = ? AND (delivered_at IS NULL OR delivered_at < '9999-01-01 00:00:00')",
        as_text(&format!("min(CASE WHEN {is_free} AND {is_due} THEN available_at END)")),
        queue.table.name,
    );
    let read = |row: &dyn Row| {
        let [ready, free, all] = [row.int(0)?, row.int(1)?, row.int(2)?].map(i64::unsigned_abs);
        let age = if ready == 0 { 0 } else { now.saturating_sub(second(row, 3)? * 1000).unsigned_abs() };
        Ok(Stats {
            ready: Some(ready),
            delayed: Some(free - ready),
            in_flight: Some(all - free),
            oldest_age: Some(Duration::from_millis(age)),
        })
    };
    let stats = link.session().fetch(Statement::new(sql).bind(&*queue.name), read).await?.pop();
    link.commit().await.map(|()| stats.unwrap_or_default())
}

pub(super) struct SharedReceiver {
    queue: SqlQueue,
    /// The token of each claim that has been renewed. A renewal and a settlement must not overlap.
    renewed: Mutex<HashMap<Receipt, u64>>,
}

impl SharedReceiver {
    pub fn new(queue: SqlQueue) -> Self {
        Self { queue, renewed: Mutex::default() }
    }

    async fn try_claim(&self, limit: Limit, company: Company) -> SqlResult<Claim> {
        let (queue, table) = (&self.queue, &self.queue.table.name);
        let mut link = queue.table.database.writer().await?;
        link.begin().await?;
        let (now, locking) = (now(queue, &mut link).await?, queue.table.dialect().traits().symfony.locking);
        let select = format!(
            "SELECT id, octet_length(body) FROM {table} WHERE {} ORDER BY available_at LIMIT {} {locking}",
            is_ready(queue, now),
            limit.count
        );
        let mut candidates = link.session().fetch(Statement::new(select).bind(&*queue.name), rows::id_and_size).await?;
        candidates.sort_unstable();

        let count = limit.admits(candidates.iter().map(|(_, size)| *size));
        let ids: Vec<_> = candidates[..count].iter().map(|(id, _)| *id).collect();
        let (mut deliveries, token) = (super::receiver::read(queue, &mut link, &ids, "").await?, token(now, company));
        if count > 0 {
            let update =
                format!("UPDATE {} SET delivered_at = {} WHERE", queue.table.dialect().by_id(table), datetime(token));
            link.session().execute(settle::among(queue, Statement::new(update), &ids)).await?;
        }
        link.commit().await?;
        deliveries.iter_mut().for_each(|delivery| delivery.receipt.claim = token.cast_unsigned());
        Ok(Claim { deliveries, more: count < candidates.len() || count == limit.count })
    }

    async fn has_ready(&self) -> SqlResult<bool> {
        let mut link = self.queue.table.database.reader().await?;
        let now = now(&self.queue, &mut link).await?;
        let select = format!(
            "SELECT id FROM {} WHERE {} ORDER BY available_at LIMIT 1",
            self.queue.table.name,
            is_ready(&self.queue, now)
        );
        let found = link.session().fetch_int(Statement::new(select).bind(&*self.queue.name)).await?;
        link.commit().await.map(|()| found.is_some())
    }
}

fn current(renewed: &HashMap<Receipt, u64>, receipt: Receipt) -> Receipt {
    Receipt { claim: renewed.get(&receipt).copied().unwrap_or(receipt.claim), ..receipt }
}

#[async_trait]
impl Receiver for SharedReceiver {
    async fn claim(&self, limit: Limit, company: Company) -> BackendResult<Claim> {
        self.queue.table.run(|| self.try_claim(limit, company)).await
    }

    async fn wait(&self, at_most: Duration) {
        let (start, patience) =
            (std::time::Instant::now(), crate::transport::Patience::for_lease(Some(self.queue.options.lease)));
        while start.elapsed() < at_most
            && tokio::time::timeout(Duration::from_millis(100), self.queue.signal.notified()).await.is_err()
            && matches!(patience.call(self.has_ready()).await, Ok(Ok(false)))
        {}
    }

    async fn renew(&self, receipts: &[Receipt]) -> BackendResult<Vec<Receipt>> {
        let (mut renewed, table) = (self.renewed.lock().await, &self.queue.table);
        let select = || table.database.read(Statement::new(format!("SELECT {}", table.now())), |row| row.int(0));
        let now = table.run(select).await?.pop().unwrap_or(0);
        let next = |receipt: Receipt| token(now, if receipt.claim % 2 == 1 { Company::Alone } else { Company::Shared });
        let changes: Vec<_> =
            receipts.iter().map(|&receipt| (Change::Renew(next(receipt)), current(&renewed, receipt))).collect();
        let outcomes = settle::apply(&self.queue, &changes).await?;
        let (kept, lost): (Vec<_>, Vec<_>) =
            receipts.iter().copied().zip(outcomes).partition(|(_, outcome)| *outcome == Settled::Done);
        renewed.extend(kept.into_iter().map(|(receipt, _)| (receipt, next(receipt).cast_unsigned())));
        Ok(lost.into_iter().map(|(receipt, _)| receipt).collect())
    }

    async fn settle(&self, settlements: &[Settlement]) -> Vec<BackendResult<Settled>> {
        let mut renewed = self.renewed.lock().await;
        let up_to_date =
            |one: &Settlement| Settlement { receipt: current(&renewed, one.receipt), action: one.action.clone() };
        let results = settle::settle(&self.queue, &Vec::from_iter(settlements.iter().map(up_to_date))).await;
        settlements
            .iter()
            .zip(&results)
            .filter(|(_, result)| result.is_ok())
            .for_each(|(one, _)| _ = renewed.remove(&one.receipt));
        results
    }
}
