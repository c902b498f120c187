//! The `doctrine_transaction` middleware: one transaction round a message's handlers.
//!
//! The message's id and everything that the handlers dispatch are written in the same commit. So a
//! redelivery finds the id and is skipped, and the database's effects happen exactly once.

use std::any::{TypeId, type_name};
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::BoxFuture;
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::{Argument, Bus, Context, Needs, Next, Sender, Staged, Step, follow_up};
use crate::message::stamp::{HandledStamp, ReceivedStamp, TransportNamesStamp};
use crate::message::{BackendError, Envelope, Error, HandlerResult, Result};
use crate::store::SharedStore;
use crate::transport::{AnyConnection, BackendResult, Driver, OpenTransaction, Running, TransactionSource};

/// A transaction that the middleware has open.
pub(crate) struct Joint {
    source: Option<Arc<dyn TransactionSource>>,
    /// `None` once it has ended.
    running: Mutex<Option<Box<dyn Running>>>,
    pub staged: Staged,
    /// A nested dispatch failed, perhaps halfway through its writes.
    is_spoilt: AtomicBool,
}

/// A handler's argument for the transaction of the `doctrine_transaction` middleware.
///
/// ```
/// use msgq::prelude::*;
/// use msgq::sqlx::{self, Sqlite};
///
/// #[derive(Message, serde::Serialize, serde::Deserialize)]
/// struct Deposit(i64);
///
/// #[message_handler]
/// async fn deposit(deposit: &Deposit, mut tx: msgq::Transaction<Sqlite>) -> HandlerResult {
///     let add = sqlx::query("UPDATE account SET cents = cents + ?").bind(deposit.0);
///     add.execute(&mut *tx.connection()?).await?;
///     Ok(())
/// }
/// ```
pub struct Transaction<DB> {
    joint: Arc<Joint>,
    database: PhantomData<fn(DB)>,
}

/// The connection of a [`Transaction`], for as long as this is kept.
pub struct Connection<'a, DB: Driver>(MappedMutexGuard<'a, DB::Connection>);

impl Joint {
    pub fn locks_out(&self, store: &SharedStore) -> bool {
        self.source.as_ref().is_some_and(|source| source.locks_out(&*store.backend.queue("default")))
    }

    fn new(source: Option<Arc<dyn TransactionSource>>, running: Box<dyn Running>) -> Arc<Self> {
        Arc::new(Self {
            source,
            running: Mutex::new(Some(running)),
            staged: Staged::default(),
            is_spoilt: false.into(),
        })
    }
}

impl<DB: Driver> Transaction<DB> {
    /// Wraps a sqlx transaction, to call a handler directly in a test. A clone sees the handler's writes.
    pub fn new(transaction: impl OpenTransaction + 'static) -> Self {
        Self { joint: Joint::new(None, Box::new(NeverCommitted(transaction))), database: PhantomData }
    }

    /// Lends the connection. Drop it before a nested dispatch whose handlers use the transaction too.
    pub fn connection(&mut self) -> Result<Connection<'_, DB>> {
        let in_use =
            |_| Error::Usage("another handler holds the transaction's connection; drop it before dispatching".into());
        let running = self.joint.running.try_lock().map_err(in_use)?;
        let connection = MutexGuard::try_map(running, |running| running.as_mut()?.connection().downcast_mut());
        connection.map(Connection).map_err(|_| Error::Usage("the transaction has ended".into()))
    }
}

struct NeverCommitted<T>(T);

impl<T: OpenTransaction> OpenTransaction for NeverCommitted<T> {
    fn connection(&mut self) -> &mut AnyConnection {
        self.0.connection()
    }
}

#[async_trait::async_trait]
impl<T: OpenTransaction> Running for NeverCommitted<T> {
    async fn record(&mut self, _: &str, _: String) -> BackendResult<bool> {
        Ok(true)
    }

    async fn recall(&mut self, _: &str) -> BackendResult<Option<String>> {
        Ok(None)
    }

    async fn is_intact(&mut self) -> BackendResult<bool> {
        Ok(true)
    }

    async fn commit(self: Box<Self>) -> BackendResult<()> {
        Err(BackendError::refused("a test's transaction is never committed"))
    }
}

impl<DB> Clone for Transaction<DB> {
    fn clone(&self) -> Self {
        Self { joint: Arc::clone(&self.joint), database: PhantomData }
    }
}

impl<DB> fmt::Debug for Transaction<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Transaction<{}>", type_name::<DB>())
    }
}

impl<DB: Driver> Deref for Connection<'_, DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<DB: Driver> DerefMut for Connection<'_, DB> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// What to do about a handler whose bus opens no transaction of its kind.
pub(crate) const NEEDS_MIDDLEWARE: &str = "takes a `Transaction`; list `doctrine_transaction` under its bus's `middleware`, on a connection to that kind of database";

#[diagnostic::do_not_recommend]
impl<DB: Driver> Argument for Transaction<DB> {
    fn declare(needs: &mut Needs) {
        needs.connection = Some(TypeId::of::<DB::Connection>());
    }

    fn get(context: Context<'_>) -> HandlerResult<Self> {
        let fits = |joint: &Arc<Joint>| {
            joint.source.iter().any(|source| source.connection_type() == TypeId::of::<DB::Connection>())
        };
        Ok(Self { joint: context.scope.transaction().filter(fits).ok_or(NEEDS_MIDDLEWARE)?, database: PhantomData })
    }
}

/// Boxed, because it and the chain call each other.
pub(super) fn run<'a>(
    source: &'a Arc<dyn TransactionSource>,
    next: Next<'a>,
    envelope: &'a mut Envelope,
) -> BoxFuture<'a, Result<()>> {
    Box::pin(transact(source, next, envelope))
}

async fn transact(source: &Arc<dyn TransactionSource>, next: Next<'_>, envelope: &mut Envelope) -> Result<()> {
    let is_received = envelope.last::<ReceivedStamp>().is_some();
    if !is_received && (next.call.staged.is_some() || next.only_queues(envelope)) {
        return next.run(envelope).await;
    }
    if let Some(outer) =
        next.scope.transaction().filter(|joint| joint.source.iter().any(|own| Arc::ptr_eq(own, source)))
    {
        let result = next.run(envelope).await;
        outer.is_spoilt.fetch_or(result.is_err(), Ordering::Relaxed);
        return result;
    }

    let mut running = source.begin().await.map_err(failed)?;
    let origin = envelope
        .last::<ReceivedStamp>()
        .filter(|_| next.call.host.is_some())
        .map(|stamp| Arc::clone(&stamp.transport_name));
    // A message sent to two transports is handled once for each.
    let delivery = origin.as_ref().map(|origin| format!("{}/{origin}", envelope.id()));
    if let Some(delivery) = &delivery
        && !running.record(&format!("handled/{delivery}"), String::new()).await.map_err(failed)?
    {
        tracing::debug!("skipped, because its transaction has committed before");
        if let Some(kept) = running.recall(&format!("follow-ups/{delivery}")).await.map_err(failed)? {
            let kept = follow_up::read(&next.bus.core, &kept).map_err(Error::other)?;
            kept.iter().for_each(|(bus, held)| _ = next.scope.hold(bus, held));
        }
        return Ok(());
    }
    let (joint, handled_before) =
        (Joint::new(Some(Arc::clone(source)), running), envelope.all::<HandledStamp>().count());
    let outer = next.scope.set_transaction(Some(Arc::clone(&joint)));
    let result = match next.run(envelope).await {
        Ok(()) => commit(&joint, &**source, next, origin.as_deref(), delivery).await,
        failure => failure,
    };
    next.scope.set_transaction(outer);
    joint.staged.close();
    if result.is_err() {
        // A handle that a handler has kept must not keep the transaction open.
        drop(joint.running.lock().await.take());
        let mut seen = 0;
        envelope.retain::<HandledStamp>(|_| {
            seen += 1;
            seen <= handled_before
        });
    }
    result
}

async fn commit(
    joint: &Joint,
    source: &dyn TransactionSource,
    next: Next<'_>,
    origin: Option<&str>,
    delivery: Option<String>,
) -> Result<()> {
    if joint.is_spoilt.load(Ordering::Relaxed) {
        return Err(Error::Usage("a nested dispatch failed inside the transaction, so it is rolled back".into()));
    }
    for (bus, mut held) in next.scope.take_held(|bus, held| can_join(source, bus, held, origin)) {
        bus.run(&mut held, super::Call::default()).await?;
    }
    joint.staged.close();
    let running = joint.running.lock().await.take();
    let mut running = running.ok_or_else(|| Error::Usage("the transaction has ended".into()))?;
    if !running.is_intact().await.map_err(failed)? {
        return Err(failed(BackendError::unavailable("the database has ended the transaction, as after a deadlock")));
    }
    joint.staged.write(&next.bus.core, running.connection()).await?;
    let left = if delivery.is_some() { next.scope.held() } else { Vec::new() };
    if let Some((delivery, kept)) = delivery.zip(follow_up::write(&left).map_err(Error::other)?) {
        running.record(&format!("follow-ups/{delivery}"), kept).await.map_err(failed)?;
    }
    running.commit().await.map_err(failed)?;
    next.scope.is_final.store(left.iter().any(|(_, held)| held.kind.stored.json.is_none()), Ordering::Relaxed);
    Ok(())
}

/// Whether a message held until after the current bus can be stored by the commit, which is "after"
/// enough, and which no crash can come between.
///
/// In a worker, one that has no route is given that of the message being handled, `origin`. A redelivery
/// of that message would be skipped, so nothing else could bring it back.
fn can_join(source: &dyn TransactionSource, bus: &Bus, held: &mut Envelope, origin: Option<&str>) -> bool {
    let joins =
        |sender: &Sender| matches!(sender, Sender::Queue(endpoint) if source.reaches(&*endpoint.holder().transport));
    let can_send = bus.chain().steps.iter().any(|step| matches!(step, Step::Send));
    let Some(senders) = bus.senders(held).ok().filter(|_| can_send) else { return false };
    if !senders.is_empty() {
        return senders.iter().all(joins);
    }
    let origin =
        origin.filter(|name| held.kind.stored.json.is_some() && bus.core.senders.get(*name).is_some_and(joins));
    origin.inspect(|&name| held.add(TransportNamesStamp { transport_names: vec![name.into()] })).is_some()
}

fn failed(source: BackendError) -> Error {
    Error::Backend { transport: "doctrine_transaction".into(), source }
}
