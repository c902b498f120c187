//! The loop that claims for one lane.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use super::board::{Arrival, Board, Ticket};
use super::steward::FIRST_ORDERS;
use super::{Engine, Source, poison};
use crate::bus::Core;
use crate::flow::control::Orders;
use crate::message::Result;
use crate::message::event::MessageFailed;
use crate::transport::{Backoff, Claim, Limit, Receiver};

/// Keeps a wake-up that is always raised, or `--sleep 0`, from spinning.
const PAUSE_AFTER_EMPTY_CLAIMS: Duration = Duration::from_millis(2);

/// What the loops of one lane share.
pub(super) struct Feed {
    pub engine: Arc<Engine>,
    pub source: Arc<Source>,
    pub receiver: Box<dyn Receiver>,
    pub board: Arc<Board>,
    pub lane: usize,
    /// If there is a store.
    pub orders: Option<watch::Receiver<Option<Orders>>>,
    /// Listeners that are being told of poison messages.
    pub telling: TaskTracker,
}

impl Feed {
    /// Ends when the worker stops, or with an error if the backend is misconfigured from the start.
    pub async fn fetch(&self, poll: Duration) -> Result<()> {
        let (board, transport) = (&self.board, self.source.name());
        let (mut backoff, mut has_worked, mut was_empty) = (Backoff::default(), false, false);
        let start = Instant::now();
        while let Some(ticket) = board.next_ticket(self.lane).await {
            let claim = match self.claim(ticket).await {
                Ok(Ok(claim)) => claim,
                Ok(Err(wait)) => {
                    board.claim_forgone(self.lane);
                    tokio::time::sleep(wait).await;
                    continue;
                }
                Err(error) => {
                    board.claim_failed(self.lane);
                    if !has_worked && error.is_misconfigured() {
                        return Err(error);
                    }
                    tracing::warn!(transport, %error, "cannot claim; trying again");
                    tokio::time::sleep(backoff.next()).await;
                    continue;
                }
            };
            let has_recovered = backoff.reset();
            if has_recovered {
                tracing::info!(transport, "claiming again");
            }
            if !std::mem::replace(&mut has_worked, true) && (has_recovered || start.elapsed() > FIRST_ORDERS / 2) {
                board.stopping.run_until_cancelled(self.await_orders()).await;
            }

            let (more, is_empty) = (claim.more, claim.deliveries.is_empty());
            let (arrival, parked) = self.sort(claim, ticket.postponement);
            board.deliver(self.lane, ticket, arrival);
            if !parked.is_empty() {
                let core = Arc::clone(&self.engine.core);
                let tell = |core: &Core| parked.into_iter().for_each(|event| core.emit(|| event));
                self.telling.spawn(async move { core.aside(tell).await });
            }
            if std::mem::replace(&mut was_empty, is_empty) && is_empty {
                tokio::time::sleep(PAUSE_AFTER_EMPTY_CLAIMS).await;
            }
            if !more {
                self.receiver.wait(poll).await;
            }
            // A transport in memory never has to wait, and would keep the other loops from running.
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    pub async fn close(&self) {
        self.telling.close();
        tokio::join!(self.receiver.close(), self.telling.wait());
    }

    /// A backend that was away from the start may be the store too, with a pause that is yet to be read.
    async fn await_orders(&self) {
        let patience = FIRST_ORDERS.min(self.source.endpoint.capabilities.lease.unwrap_or(Duration::MAX) / 2);
        if let Some(mut orders) = self.orders.clone() {
            _ = tokio::time::timeout(patience, orders.wait_for(Option::is_some)).await;
        }
    }

    /// Claims no more than the transport's rate limit allows. If that is nothing, it says for how long.
    async fn claim(&self, Ticket { limit, company, .. }: Ticket) -> Result<Result<Claim, Duration>> {
        let (endpoint, count) = match self.source.allowance(&self.engine).await? {
            Ok(allowed) => (&self.source.endpoint, limit.count.min(allowed)),
            Err(wait) => return Ok(Err(wait)),
        };
        let claim = endpoint.capabilities.patience().call(self.receiver.claim(Limit { count, ..limit }, company)).await;
        claim.flatten().map(Ok).map_err(|error| endpoint.error(error))
    }

    fn sort(&self, mut claim: Claim, postponement: Option<Duration>) -> (Arrival, Vec<MessageFailed>) {
        self.source.endpoint.inbound(&mut claim.deliveries);
        let (mut arrival, mut parked) = (Arrival { more: claim.more, ..Arrival::default() }, Vec::new());
        for delivery in claim.deliveries {
            let (receipt, is_suspect) = (delivery.receipt, poison::is_suspect(&delivery));
            if poison::is_poison(&delivery) {
                let (fate, event) = poison::park(&self.engine, &self.source, delivery);
                arrival.removed.push((receipt, fate));
                arrival.parked += 1;
                parked.push(event);
            } else if let Some(delay) = postponement.filter(|_| is_suspect) {
                arrival.removed.push((receipt, poison::requeue(&self.source, delivery, Some(delay))));
            } else {
                arrival.has_suspect |= is_suspect;
                match delivery.lapsed {
                    None => arrival.runnable.push(delivery),
                    Some(_) => arrival.lapsed.push((receipt, poison::requeue(&self.source, delivery, None))),
                }
            }
        }
        if !arrival.lapsed.is_empty() {
            let (transport, count) = (self.source.name(), arrival.lapsed.len());
            tracing::warn!(transport, count, "recovering messages whose worker died or lost its lease");
        }
        (arrival, parked)
    }
}
