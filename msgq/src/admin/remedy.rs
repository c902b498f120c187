//! Retrying and removing parked messages.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::failures::{FailedMessage, Failures, browse};
use crate::flow::{Seat, Slots};
use crate::message::{Error, MessageId, Result, text};
use crate::store::digest;
use crate::transport::{Browser, Io, Settled, Settlement};
use crate::worker::{Fate, Record, Source};

/// How long a retry that was killed holds up the next.
const TURN_LEASE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Remedy {
    /// Back to its first transport, with fresh retries.
    Retry,
    Remove,
}

/// What a remedy did.
#[derive(Default)]
pub(crate) struct Applied {
    pub count: u64,
    /// Ids that the filter names, and that were not there.
    pub missing: HashSet<MessageId>,
    /// Messages that stay, because the transport that they came from is gone or unknown.
    pub stranded: u64,
    /// What ended it early in one of the transports.
    pub error: Option<Error>,
}

impl Remedy {
    /// As an order, and once it is done.
    pub fn words(self) -> (&'static str, &'static str) {
        if self == Self::Retry { ("Retry", "retried") } else { ("Remove", "removed") }
    }
}

impl Applied {
    /// What was left undone, besides an error.
    pub fn shortfall(&self) -> Option<String> {
        let stranded = (self.stranded > 0).then(|| {
            format!(
                "left {} whose first transport is not declared; declare it, or consume the failure transport",
                text::messages(self.stranded)
            )
        });
        let missing = || format!("no failed message has the id {}", text::shorten(text::list(&self.missing), 400));
        stranded.or_else(|| (!self.missing.is_empty()).then(missing))
    }
}

impl Failures {
    /// `progress` is told how many messages each page held.
    pub async fn apply(self, remedy: Remedy, progress: impl Fn(u64) + Send + Sync + 'static) -> Result<Applied> {
        let io = self.messenger.0.engine.io.clone();
        let apply = async move {
            let mut applied = Applied { missing: self.filter.ids.clone(), ..Applied::default() };
            for source in &self.sources {
                let turn = if remedy == Remedy::Retry { self.wait_for_turn(source).await } else { None };
                let error = self.apply_to_source(remedy, source, &mut applied, &progress).await.err();
                Seat::release(turn).await;
                applied.error = applied.error.or(error);
            }
            applied
        };
        io.run(apply).await.map_err(Error::other)
    }

    /// A listing claims nothing, so two retries at once would both send a message to another backend.
    async fn wait_for_turn(&self, source: &Source) -> Option<Seat> {
        let store = self.messenger.0.engine.core.stores.shared.clone()?;
        let turns = Slots { store, entry: format!("retry/{}", digest(&[source.name()])) };
        loop {
            // An outage of the store must not keep messages parked.
            let taken = turns.clone().take(1, Some(TURN_LEASE)).await;
            match taken.inspect_err(|error| tracing::warn!(%error, "cannot keep other retries out")).ok()? {
                Ok(seat) => return Some(seat),
                Err(wait) => tokio::time::sleep(wait).await,
            }
        }
    }

    async fn apply_to_source(
        &self,
        remedy: Remedy,
        source: &Source,
        applied: &mut Applied,
        progress: impl Fn(u64),
    ) -> Result<()> {
        let mut browser = browse(source)?;
        while let Some(page) = self.next_page(source, &mut *browser).await? {
            progress(page.len() as u64);
            self.apply_to_page(remedy, source, &mut *browser, page, applied).await?;
        }
        _ = Io::in_time(browser.close()).await;
        Ok(())
    }

    async fn apply_to_page(
        &self,
        remedy: Remedy,
        source: &Source,
        browser: &mut dyn Browser,
        page: Vec<(FailedMessage, Record<'_>)>,
        applied: &mut Applied,
    ) -> Result<()> {
        let mut fates = Vec::new();
        for (failed, record) in page {
            applied.missing.remove(&failed.id);
            let receipt = record.delivery.receipt;
            let fate = match (remedy, failed.transport.and_then(|name| self.messenger.0.engine.source(&name))) {
                (Remedy::Remove, _) => Fate::Ack,
                (Remedy::Retry, Some(origin)) => Fate::Move(Arc::clone(&origin.endpoint), record.replayed()),
                (Remedy::Retry, None) => {
                    applied.stranded += 1;
                    continue;
                }
            };
            fates.push(async move { Ok(Settlement { receipt, action: fate.carry_out(&source.endpoint).await? }) });
        }
        // What has been sent is settled even if the rest is refused, or the next try would send it again.
        let (mut settlements, mut refusal) = (Vec::new(), Ok(()));
        for settlement in join_all(fates).await {
            refusal = refusal.and(settlement.map(|settlement| settlements.push(settlement)));
        }
        if settlements.is_empty() {
            return refusal;
        }
        let results =
            source.endpoint.capabilities.patience().each(settlements.len(), browser.settle(&settlements)).await;
        applied.count += results.iter().filter(|result| matches!(result, Ok(Settled::Done))).count() as u64;
        refusal.and(
            results.into_iter().try_for_each(|result| result.map(drop).map_err(|error| source.endpoint.error(error))),
        )
    }
}
