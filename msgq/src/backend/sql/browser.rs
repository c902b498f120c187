//! Listing a queue. A receipt holds the row's present token, so settling works as for a claim.

use async_trait::async_trait;

use super::queue::SqlQueue;
use super::rows::id_and_size;
use super::session::{SqlResult, Statement};
use super::{receiver, settle};
use crate::transport::{BackendResult, Browser, Delivery, Limit, Settled, Settlement};

const PAGE: Limit = Limit { count: 1000, bytes: 4 << 20 };

pub(super) struct SqlBrowser {
    queue: SqlQueue,
    /// The ids still to list. Eight bytes for each message buy a fixed view, read from the index alone.
    ids: Option<std::collections::VecDeque<i64>>,
}

impl SqlBrowser {
    pub fn new(queue: SqlQueue) -> Self {
        Self { queue, ids: None }
    }
}

async fn all_ids(queue: &SqlQueue) -> SqlResult<Vec<i64>> {
    let select = Statement::new(format!("SELECT id FROM {} WHERE queue_name = ?", queue.table.name));
    let mut ids = queue.table.database.read(select.bind(&*queue.name), |row| row.int(0)).await?;
    ids.sort_unstable();
    Ok(ids)
}

/// Reads the unclaimed rows among the first of `ids`, and tells up to which id it has looked.
async fn page(queue: &SqlQueue, ids: &[i64]) -> SqlResult<(Vec<Delivery>, Option<i64>)> {
    let (table, now) = (&queue.table.name, queue.table.now());
    let mut link = queue.table.database.reader().await?;
    let unclaimed = if queue.table.is_shared {
        super::shared::unclaimed(queue, &mut link).await?
    } else {
        format!("leased_until <= {now}")
    };
    let select = Statement::new(format!("SELECT id, length(body) FROM {table} WHERE {unclaimed} AND"));
    let mut sizes = link.session().fetch(settle::among(queue, select, ids), id_and_size).await?;
    sizes.sort_unstable();
    let count = PAGE.admits(sizes.iter().map(|(_, size)| *size));
    let admitted: Vec<_> = sizes[..count].iter().map(|(id, _)| *id).collect();
    let last = if count < sizes.len() { admitted.last() } else { ids.last() };
    // One that a worker has claimed since would come with that worker's receipt.
    let deliveries = receiver::read(queue, &mut link, &admitted, &format!("{unclaimed} AND")).await?;
    link.commit().await.map(|()| (deliveries, last.copied()))
}

#[async_trait]
impl Browser for SqlBrowser {
    async fn next_page(&mut self) -> BackendResult<Vec<Delivery>> {
        let queue = &self.queue;
        let ids = match &mut self.ids {
            Some(ids) => ids,
            unread => unread.insert(queue.table.run(|| all_ids(queue)).await?.into()),
        };
        while !ids.is_empty() {
            let next: Vec<_> = ids.iter().take(PAGE.count).copied().collect();
            let (deliveries, last) = queue.table.run(|| page(queue, &next)).await?;
            ids.drain(..next.partition_point(|id| Some(*id) <= last));
            if !deliveries.is_empty() {
                return Ok(deliveries);
            }
        }
        Ok(Vec::new())
    }

    async fn settle(&mut self, settlements: &[Settlement]) -> Vec<BackendResult<Settled>> {
        settle::settle(&self.queue, settlements).await
    }
}
