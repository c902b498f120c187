//! Plays a worker's part, one message at a time, on the virtual clock.

use std::any::Any;
use std::sync::Arc;

use futures_util::future::{BoxFuture, try_join_all};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::TestMessenger;
use crate::backend::memory::MemoryQueue;
use crate::bus::{Gatherer, Host};
use crate::flow::control::Orders;
use crate::message::{Error, Result};
use crate::transport::{Company, Limit, Settlement};
use crate::worker::{Attempt, Source};

/// Deliveries at one virtual instant. Past this, handlers are dispatching or snoozing in a circle.
const MAX_AT_ONCE: usize = 1_000_000;

/// Returned by [`TestMessenger::advance`]. Awaiting it drains.
pub struct Advance<'a>(pub(super) &'a TestMessenger);

impl Advance<'_> {
    /// See [`TestMessenger::drain`].
    pub async fn drain(self) -> Result<usize> {
        self.0.drain().await
    }
}

impl<'a> IntoFuture for Advance<'a> {
    type Output = Result<usize>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.drain())
    }
}

impl TestMessenger {
    /// Handles every message that is due, and those that this dispatches. Returns how many deliveries that took.
    ///
    /// Time that has been [advanced](Self::advance) is played through as a worker would have lived it:
    /// each tick and retry runs at its own time. A handler's failure is retried or parked, not returned.
    pub async fn drain(&self) -> Result<usize> {
        let (clock, end) = (&self.messenger.0.engine.core.clock, self.now());
        let mut time = std::mem::replace(&mut *self.drained_to.lock(), end);
        let mut deliveries = 0;
        while time <= end && time < Timestamp::MAX {
            clock.set(time);
            let count;
            (count, time) = self.play_instant().await.inspect_err(|_| clock.set(end))?;
            deliveries += count;
        }
        clock.set(end);
        Ok(deliveries)
    }

    fn sources(&self) -> impl Iterator<Item = &Source> {
        self.messenger.0.engine.sources.iter().map(|source| &**source).filter(|source| !source.holds_failures)
    }

    /// Returns how many deliveries it made, and the next time at which something is due.
    async fn play_instant(&self) -> Result<(usize, Timestamp)> {
        let (orders, mut next) = (self.orders().await?, Timestamp::MAX);
        for ticker in &mut *self.tickers.lock().await {
            next = next.min(ticker.send_due(&orders).await?);
        }
        let (mut deliveries, mut aside) = (0, Vec::new());
        let mut flush = CancellationToken::new();
        let mut gatherer = Gatherer::new(1, flush.clone());
        while deliveries < MAX_AT_ONCE {
            match self.next_source().await? {
                Ok(source) => {
                    let host = Arc::new(Host { batches: Some(gatherer.entrance(0)), ..Host::default() });
                    match host.until_aside(Box::pin(self.run_one(source, Arc::clone(&host)))).await {
                        Ok(result) => result?,
                        Err(rest) => aside.push(rest),
                    }
                    deliveries += 1;
                }
                // A handler may have changed a schedule.
                Err(_) if aside.is_empty() && self.orders().await? != orders => return Ok((deliveries, self.now())),
                Err(due) if aside.is_empty() => return Ok((deliveries, due.min(next))),
                Err(_) => {
                    std::mem::take(&mut flush).cancel();
                    gatherer = Gatherer::new(1, flush.clone());
                    try_join_all(aside.drain(..)).await?;
                }
            }
        }
        Err(Error::Usage(format!(
            "`drain` ran {MAX_AT_ONCE} messages at one instant; do handlers dispatch in a circle?"
        )))
    }

    async fn orders(&self) -> Result<Orders> {
        match &self.messenger.0.engine.core.stores.shared {
            Some(store) => Orders::read(store).await,
            None => Ok(Orders::default()),
        }
    }

    /// The first transport with a message that may start now, or else the time when one may.
    async fn next_source(&self) -> Result<Result<&Source, Timestamp>> {
        let (engine, paused, mut next) = (&self.messenger.0.engine, self.orders().await?.paused, Timestamp::MAX);
        for source in Vec::from_iter(self.sources().filter(|source| !paused.contains(source.name()))) {
            let Some(due) = next_due(source) else { continue };
            match source.allowance(engine).await? {
                Ok(_) if due <= self.now() => return Ok(Ok(source)),
                allowed => next = next.min(due.max(engine.core.clock.after(allowed.err().unwrap_or_default()))),
            }
        }
        Ok(Err(next))
    }

    async fn run_one(&self, source: &Source, host: Arc<Host>) -> Result<()> {
        let (endpoint, receiver) = (&source.endpoint, source.endpoint.transport.receiver());
        let attempt = Attempt { engine: &self.messenger.0.engine, source, bus: None, host: &host };
        let mut claim = receiver
            .claim(Limit { count: 1, bytes: 1 }, Company::Alone)
            .await
            .map_err(|error| endpoint.error(error))?;
        endpoint.inbound(&mut claim.deliveries);
        for delivery in claim.deliveries {
            let receipt = delivery.receipt;
            let action = attempt.run(delivery).await.fate.carry_out(endpoint).await?;
            receiver.settle(&[Settlement { receipt, action }]).await;
        }
        Ok(())
    }
}

fn next_due(source: &Source) -> Option<Timestamp> {
    (&*source.endpoint.transport as &dyn Any).downcast_ref::<MemoryQueue>()?.next_due()
}
