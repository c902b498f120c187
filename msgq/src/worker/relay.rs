//! Moves due messages from an outbox to their transports, unread: confirm first, and delete after.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{Engine, Fate, Record, Source};
use crate::message::{BackendErrorKind, Due, Error, Result};
use crate::serializer::headers;
use crate::transport::{Backoff, Company, Delivery, Limit, Order, Outgoing, Receipt, Receiver, Settlement};

const BATCH: Limit = Limit { count: 1024, bytes: 4 << 20 };
/// A full queue refuses messages too, so one refusal is not enough to park.
const REFUSALS: &str = "msgq-refusals";
const MAX_REFUSALS: u32 = 3;

pub(super) struct Relay {
    pub engine: Arc<Engine>,
    pub outbox: Arc<Source>,
}

impl Relay {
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
        let (action, outage) =
            settled.map_or_else(|error| (crate::transport::Action::Release, Some(error)), |action| (action, None));
        (Settlement { receipt, action }, outage)
    }

    async fn fate(&self, mut delivery: Delivery) -> Result<Fate> {
        let mut message = Outgoing { encoded: delivery.encoded.clone(), due: Due::NOW, priority: delivery.priority };
        let target = message.encoded.headers.remove(headers::RELAY_TO);
        let refusals = message.encoded.headers.remove(REFUSALS).and_then(|count| count.parse().ok()).unwrap_or(0) + 1;
        let error = match target.as_deref().and_then(|name| self.engine.source(name)) {
            None => "the transport that it waited for is not declared".to_owned(),
            Some(target) => match target.endpoint.send(message, Order::Kept).await {
                Ok(()) => return Ok(Fate::Ack),
                Err(Error::Backend { source, .. }) if source.kind() == BackendErrorKind::Refused => source.to_string(),
                Err(outage) => return Err(outage),
            },
        };
        if refusals < MAX_REFUSALS {
            delivery.encoded.headers.insert(REFUSALS.into(), refusals.to_string());
            let again = Outgoing {
                encoded: delivery.encoded,
                due: Due::After(Duration::from_secs(refusals.into())),
                priority: delivery.priority,
            };
            return Ok(Fate::Move(Arc::clone(&self.outbox.endpoint), again));
        }
        delivery.encoded.headers.retain(|name, _| name != REFUSALS && name != headers::RELAY_TO);
        let mut record = Record::open(&self.engine, delivery);
        record.note_error(&format!("cannot relay the message: {error}"));
        tracing::error!(id = %record.envelope.id(), outbox = self.outbox.name(), error, "parked a message that cannot be relayed");
        Ok(record.park_for(&self.outbox, target.as_deref().unwrap_or(self.outbox.name()), refusals))
    }
}
