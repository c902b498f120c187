//! Claiming messages, and waiting for them.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use rustc_hash::FxHashMap;

use super::bookmark::{Bookmark, Place};
use super::queue::SqlQueue;
use super::rows::{self, millis};
use super::session::{Session, SqlResult, Statement};
use super::settle;
use crate::backend::outage::OutageGuard;
use crate::message::stamp::PriorityStamp;
use crate::transport::{
    BackendResult, Claim, Company, Delivery, Limit, Patience, Receipt, Receiver, Settled, Settlement,
};

pub(super) struct SqlReceiver {
    queue: SqlQueue,
    outages: OutageGuard,
    bookmark: Option<Bookmark>,
    /// Keeps the database's notifications coming, where it has them.
    listener: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Clone, Copy)]
pub(super) struct ClaimRequest {
    pub limit: Limit,
    pub token: i64,
    /// The rows of its rank up to this one may be skipped.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    pub after: Option<Place>,
    /// A lease counts as lapsed only if it had expired by this moment.
    lapsed_by: Instant,
}

impl SqlReceiver {
    pub fn new(queue: SqlQueue) -> Self {
        let listener = queue.options.use_notify.then(|| queue.table.dialect().listen(&queue.table)).flatten();
        let bookmark = queue.table.dialect().traits().uses_bookmarks.then(Bookmark::default);
        Self { outages: OutageGuard::new(queue.options.lease), bookmark, queue, listener }
    }

    /// How long until the first unclaimed message is due.
    async fn until_due(&self) -> BackendResult<Option<Duration>> {
        let SqlQueue { table, name, .. } = &self.queue;
        let ranks: Vec<_> = (0..=PriorityStamp::MAX).map(|rank| format!("SELECT {rank} AS number")).collect();
        let sql = format!(
            "SELECT min((SELECT available_at FROM {} WHERE queue_name = ? AND priority_rank = number AND lease_token = 0 \
                         ORDER BY available_at LIMIT 1)) - {} FROM ({}) AS ranks",
            table.dialect().by_due(&table.name),
            table.now(),
            ranks.join(" UNION ALL "),
        );
        let read = || table.database.read(Statement::new(&sql).bind(&**name), |row| row.optional_int(0));
        let wait = Patience::for_lease(Some(self.queue.options.lease)).call(table.run(read)).await??.pop().flatten();
        Ok(wait.map(|wait| Duration::from_millis(wait.try_into().unwrap_or(0))))
    }
}

#[async_trait]
impl Receiver for SqlReceiver {
    async fn claim(&self, limit: Limit, company: Company) -> BackendResult<Claim> {
        let (token, start) = (rows::new_token(company), Instant::now());
        let (table, after) = (&self.queue.table, self.bookmark.as_ref().and_then(Bookmark::place));
        let request = ClaimRequest { limit, token, after, lapsed_by: self.outages.lapsed_by() };
        let mut claim = table.run(|| table.dialect().claim(&self.queue, &request)).await?;
        self.outages.note_claim();
        if let Some(bookmark) = &self.bookmark {
            bookmark.advance(after, start, &mut claim);
        }
        for delivery in &mut claim.deliveries {
            delivery.receipt.claim = token.cast_unsigned();
        }
        Ok(claim)
    }

    async fn wait(&self, at_most: Duration) {
        let start = Instant::now();
        let poll = if self.listener.is_some() { at_most } else { self.queue.table.dialect().traits().poll };
        // Expired leases raise no signal, and only a claim looks for them.
        let at_most = at_most.min(self.queue.options.lease / 4);
        let mut due_at = None;
        while let Some(left) = at_most.checked_sub(start.elapsed()) {
            let signal = self.queue.signal.notified();
            if due_at.is_none() || self.queue.table.dialect().is_astir() {
                let Ok(until_due) = self.until_due().await else { return };
                due_at = Some(Instant::now() + until_due.unwrap_or(Duration::MAX).min(at_most + poll));
            }
            let nap = due_at.map_or(poll, |due_at| due_at.saturating_duration_since(Instant::now()).min(poll));
            // A nap that was cut short, by a signal or for a due message, ends in a claim.
            if nap.is_zero() || tokio::time::timeout(nap.min(left), signal).await.is_ok() || nap < poll {
                return;
            }
        }
    }

    async fn renew(&self, receipts: &[Receipt]) -> BackendResult<Vec<Receipt>> {
        settle::renew(&self.queue, receipts).await
    }

    async fn settle(&self, settlements: &[Settlement]) -> Vec<BackendResult<Settled>> {
        let results = settle::settle(&self.queue, settlements).await;
        self.bookmark.iter().for_each(|bookmark| bookmark.note(settlements));
        results
    }
}

impl ClaimRequest {
    #[cfg(feature = "mysql")]
    pub fn of_one(self) -> Self {
        Self { limit: Limit { count: 1, ..self.limit }, ..self }
    }

    /// Binds the queue's name, how long ago a lease must have expired, and the count.
    pub fn bind<'a>(&self, statement: Statement<'a>, queue: &'a SqlQueue) -> Statement<'a> {
        let count = i64::try_from(self.limit.count).unwrap_or(i64::MAX);
        statement.bind(&*queue.name).bind(millis(self.lapsed_by.elapsed())).bind(count)
    }

    /// The end of a `SELECT` of the rows to claim, in order, for [`Self::bind`].
    ///
    /// Naming each rank lets the database probe the index once for each, and skip what is not yet due.
    #[cfg(any(feature = "sqlite", feature = "mysql"))]
    pub fn candidates(queue: &SqlQueue, also: &str) -> String {
        let (table, now) = (queue.table.dialect().by_due(&queue.table.name), queue.table.now());
        format!(
            "FROM {table} WHERE queue_name = ? AND priority_rank IN (0, 1, 2, 3, 4, 5, 6, 7, 8, 9) \
             AND available_at <= {now} AND leased_until <= {now} - ? {also} ORDER BY priority_rank, available_at, id LIMIT ?"
        )
    }

    /// Reads and leases as many of the locked `candidates`, given as id and size, as the limit admits.
    #[cfg(any(feature = "sqlite", feature = "mysql"))]
    pub async fn lease(
        &self,
        queue: &SqlQueue,
        session: &mut dyn Session,
        candidates: &[(i64, usize)],
    ) -> SqlResult<Claim> {
        let count = self.limit.admits(candidates.iter().map(|(_, size)| *size));
        let ids: Vec<_> = candidates[..count].iter().map(|(id, _)| *id).collect();
        let deliveries = read(queue, session, &ids, "").await?;
        if count > 0 {
            let (table, now) = (queue.table.dialect().by_id(&queue.table.name), queue.table.now());
            let update = Statement::new(format!("UPDATE {table} SET lease_token = ?, leased_until = {now} + ? WHERE"));
            session
                .execute(settle::among(queue, update.bind(self.token).bind(millis(queue.options.lease)), &ids))
                .await?;
        }
        Ok(Claim { deliveries, more: count < candidates.len() || count == self.limit.count })
    }
}

/// Reads the rows with these ids, in that order.
pub(super) async fn read(
    queue: &SqlQueue,
    session: &mut dyn Session,
    ids: &[i64],
    condition: &str,
) -> SqlResult<Vec<Delivery>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let rows = settle::among(queue, Statement::new(format!("FROM {} WHERE {condition}", queue.table.name)), ids);
    let mut deliveries = match queue.table.is_shared {
        true => super::shared::deliveries(session, rows).await?,
        false => queue.table.dialect().deliveries(session, rows).await?,
    };
    let places: FxHashMap<u64, usize> = ids.iter().enumerate().map(|(place, id)| (id.cast_unsigned(), place)).collect();
    deliveries.sort_by_key(|delivery| places.get(&delivery.receipt.message).copied());
    Ok(deliveries)
}
