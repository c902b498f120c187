//! Moves due messages from an outbox to their transports, unread: confirm first, and delete after.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::absences::Absences;
use super::{Engine, Fate, Record, Source};
use crate::message::{BackendError, BackendErrorKind, Due, Error, Result};
use crate::serializer::headers;
use crate::transport::{Action, Backoff, Company, Delivery, Limit, Order, Outgoing, Receipt, Receiver, Settlement};

const BATCH: Limit = Limit { count: 1024, bytes: 4 << 20 };
/// A full queue refuses messages too, so one refusal is not enough to park.
const REFUSALS: &str = "msgq-refusals";
const MAX_REFUSALS: u32 = 3;

pub(super) struct Relay {
    engine: Arc<Engine>,
    outbox: Arc<Source>,
    /// Set if the outbox feeds several transports.
    absences: Option<Absences>,
}

impl Relay {
    pub fn new(engine: &Arc<Engine>, outbox: &Arc<Source>) -> Self {
        let outboxes = engine.sources.iter().filter_map(|source| source.endpoint.outbox.get());
        let is_shared = outboxes.filter(|other| Arc::ptr_eq(other, &outbox.endpoint)).count() > 1;
        Self { engine: Arc::clone(engine), outbox: Arc::clone(outbox), absences: is_shared.then(Absences::default) }
    }

    /// Ends with the batch that is under way when the worker stops.
    pub async fn run(&self, poll: Duration, stopping: &CancellationToken) -> Result<()> {
        let (receiver, mut backoff, mut has_worked) =
            (self.outbox.endpoint.transport.receiver(), Backoff::default(), false);
        while !stopping.is_cancelled() {
            match self.relay_batch(&*receiver, &mut has_worked).await {
                Ok(more) => {
                    backoff.reset();
                    if !more {
                        stopping.run_until_cancelled(receiver.wait(poll)).await;
                    }
                }
                Err(error) if !has_worked && error.is_misconfigured() => return Err(error),
                Err(error) => {
                    tracing::warn!(outbox = self.outbox.name(), %error, "cannot relay; trying again");
                    stopping.run_until_cancelled(sleep(backoff.next())).await;
                }
            }
        }
        Ok(())
    }

    /// Tells whether more may be due.
    async fn relay_batch(&self, receiver: &dyn Receiver, has_worked: &mut bool) -> Result<bool> {
        let (endpoint, patience) = (&self.outbox.endpoint, self.outbox.endpoint.capabilities.patience());
        let mut claim = patience
            .call(receiver.claim(BATCH, Company::Shared))
            .await
            .flatten()
            .map_err(|error| endpoint.error(error))?;
        *has_worked = true;
        endpoint.inbound(&mut claim.deliveries);
        if claim.deliveries.is_empty() {
            return Ok(claim.more);
        }
        let receipts: Vec<_> = claim.deliveries.iter().map(|delivery| delivery.receipt).collect();
        let (settlements, outages): (Vec<_>, Vec<_>) = tokio::select! {
            moved = join_all(claim.deliveries.into_iter().map(|delivery| self.relay(delivery))) => moved.into_iter().unzip(),
            never = self.keep_leases(receiver, &receipts) => never,
        };
        let settled = patience.each(settlements.len(), receiver.settle(&settlements)).await;
        let failures = settled.into_iter().filter_map(|result| Some(endpoint.error(result.err()?)));
        outages.into_iter().flatten().chain(failures).next().map_or(Ok(claim.more), Err)
    }

    async fn keep_leases<Never>(&self, receiver: &dyn Receiver, receipts: &[Receipt]) -> Never {
        loop {
            sleep(self.outbox.endpoint.capabilities.lease.map_or(Duration::MAX, |lease| lease / 4)).await;
            _ = receiver.renew(receipts).await;
        }
    }

    /// An outage gives the message back as it was, and is returned too.
    async fn relay(&self, delivery: Delivery) -> (Settlement, Option<Error>) {
        let receipt = delivery.receipt;
        let settled = async { self.fate(delivery).await?.carry_out(&self.outbox.endpoint).await }.await;
        let (action, outage) = settled.map_or_else(|error| (Action::Release, Some(error)), |action| (action, None));
        (Settlement { receipt, action }, outage)
    }

    async fn fate(&self, mut delivery: Delivery) -> Result<Fate> {
        let mut message = delivery.clone().into_outgoing(Due::NOW);
        let target = message.encoded.headers.remove(headers::RELAY_TO);
        let refusals = message.encoded.headers.remove(REFUSALS).and_then(|count| count.parse().ok()).unwrap_or(0) + 1;
        let error = match target.as_deref().and_then(|name| self.engine.source(name)) {
            None => "the transport that it waited for is not declared".to_owned(),
            Some(target) => match self.send(target, message, delivery.due_at).await {
                Ok(None) => return Ok(Fate::Ack),
                Ok(Some(time)) => return Ok(Fate::put_back(&self.outbox, delivery, Due::At(time))),
                Err(Error::Backend { source, .. }) if is_refusal(&source) => source.to_string(),
                Err(outage) => return Err(outage),
            },
        };
        if refusals < MAX_REFUSALS {
            delivery.encoded.headers.insert(REFUSALS.into(), refusals.to_string());
            return Ok(Fate::put_back(&self.outbox, delivery, Due::After(Duration::from_secs(refusals.into()))));
        }
        delivery.encoded.headers.retain(|name, _| name != REFUSALS && name != headers::RELAY_TO);
        let (origin, error) =
            (target.as_deref().unwrap_or(self.outbox.name()), format!("cannot relay the message: {error}"));
        let (fate, event) = Record::open(&self.engine, delivery).abandon(&self.outbox, origin, error, refusals);
        self.engine.core.aside(|core| core.emit(|| event)).await;
        Ok(fate)
    }

    /// In a shared outbox, an outage gives a time until which to put the message off.
    async fn send(&self, target: &Source, message: Outgoing, due_at: Option<Timestamp>) -> Result<Option<Timestamp>> {
        let (clock, name) = (&self.engine.core.clock, &target.endpoint.name);
        let send = target.endpoint.send(message, Order::Kept);
        let Some(absences) = &self.absences else { return send.await.map(|()| None) };
        // The database's clock may be ahead of ours.
        let now = || clock.now().max(due_at.unwrap_or(Timestamp::MIN));
        let start = now();
        if let Some(time) = absences.until(name).filter(|time| *time > start) {
            return Ok(Some(time));
        }
        match send.await {
            Err(Error::Backend { source, .. }) if !is_refusal(&source) => {
                Ok(Some(absences.note(name, start, now(), &source)))
            }
            sent => {
                absences.end(name);
                sent.map(|()| None)
            }
        }
    }
}

fn is_refusal(error: &BackendError) -> bool {
    error.kind() == BackendErrorKind::Refused
}
