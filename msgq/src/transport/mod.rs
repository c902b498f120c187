//! The contract that every queue backend implements.
//!
//! A transport moves batches of bytes. Retries, failures, poison messages and limits are the
//! worker's business, written once above this contract. Register your own with
//! [`Builder::transport`](crate::Builder::transport).
//!
//! msgq calls these traits on a thread of its own, so that handlers cannot starve them. Calls must
//! not block that thread, and may be cancelled at any await.

mod dsn;
mod endpoint;
mod inbox;
mod io;
mod options;
mod transaction;
mod writer;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

pub use async_trait::async_trait;
pub use dsn::Dsn;
#[cfg(any(feature = "sqlite", feature = "amqp", feature = "redis"))]
pub(crate) use dsn::decoded;
pub(crate) use endpoint::{Endpoint, Order};
#[cfg(any(feature = "sql", feature = "amqp", feature = "redis"))]
pub(crate) use inbox::REPLY_PREFIX;
#[cfg(feature = "amqp")]
pub(crate) use inbox::ReplySource;
pub use inbox::{Inbox, ReplyStats};
pub(crate) use io::{Backoff, Io, Patience};
use jiff::Timestamp;
pub use options::{InvalidSetting, TransportSettings};
pub(crate) use options::{parse_bool, parse_duration, parse_size};

pub use transaction::{AnyConnection, Driver, OpenTransaction};
pub(crate) use transaction::{Running, TransactionSource};

pub use crate::message::{BackendError, BackendErrorKind, Due};
use crate::serializer::Encoded;

/// A message that no slot has taken in this time goes back for other workers.
pub(crate) const GIVE_BACK_AFTER: Duration = Duration::from_millis(250);

/// The result of a call to a backend.
pub type BackendResult<T> = Result<T, BackendError>;

/// One queue. Creating it must not connect.
#[async_trait]
pub trait Transport: Any + Send + Sync {
    /// What it can do.
    fn capabilities(&self) -> Capabilities;

    /// Stores messages in order, with one result for each. `Ok` means committed or confirmed.
    async fn send(&self, messages: &[Outgoing]) -> Vec<BackendResult<()>>;

    /// Stores messages on the application's connection, inside its open transaction, and on the caller's task.
    ///
    /// It is called only if [`Capabilities::transactions`] is set.
    async fn send_in(&self, _connection: &mut AnyConnection, _messages: &[Outgoing]) -> BackendResult<()> {
        Err(BackendError::misconfigured("it cannot join a transaction"))
    }

    /// Begins consuming, for one worker.
    fn receiver(&self) -> Box<dyn Receiver>;

    /// Creates whatever the backend needs. It may run any number of times, from many processes.
    async fn setup(&self) -> BackendResult<()> {
        Ok(())
    }

    /// The statements that [`setup`](Self::setup) runs, on a SQL backend.
    fn schema(&self) -> Vec<String> {
        Vec::new()
    }

    /// Connects, and returns warnings about settings that put messages at risk.
    async fn check(&self) -> BackendResult<Vec<String>> {
        self.stats().await.map(|_| Vec::new())
    }

    /// Tells cheaply whether the backend answers.
    async fn ping(&self) -> BackendResult<()> {
        self.stats().await.map(drop)
    }

    /// Counts the messages.
    async fn stats(&self) -> BackendResult<Stats> {
        Ok(Stats::default())
    }

    /// Lists messages without consuming them, if the backend can.
    fn browse(&self) -> Option<Box<dyn Browser>> {
        None
    }

    /// A second queue on the same backend, for this one's failures when no `failure_transport` is set.
    fn failure_queue(&self) -> Option<Arc<dyn Transport>> {
        None
    }

    /// The queue that a request names for its reply, as a target of [`Action::Replace`] here. `None`
    /// if the backend has no replies. What nobody reads from it must go away by itself.
    fn reply_queue(&self, _address: &str) -> Option<Arc<dyn Transport>> {
        None
    }

    /// Where this process waits for replies. Most backends return [`Inbox::on`].
    fn inbox(&self) -> Option<Arc<Inbox>> {
        None
    }

    /// The same transport, for consuming only these of its queues. `None` if it has none of them.
    fn only_queues(&self, _names: &[String]) -> Option<Arc<dyn Transport>> {
        None
    }

    /// Whether [`Action::Replace`] can store into `other` in the commit that settles a message here.
    fn commits_with(&self, _other: &dyn Transport) -> bool {
        false
    }

    /// Whether `other` holds the very same messages.
    fn is_same_queue(&self, _other: &dyn Transport) -> bool {
        false
    }
}

/// One worker's side of a queue. Its calls overlap, and none may wait for another to end.
#[async_trait]
pub trait Receiver: Send + Sync {
    /// Leases due messages: highest priority first, then earliest due. It does not wait for any.
    ///
    /// A message that is neither settled nor renewed is delivered again, as lapsed, even when this
    /// call was cancelled.
    async fn claim(&self, limit: Limit, company: Company) -> BackendResult<Claim>;

    /// Returns when a message may have become due, and after `at_most` in any case.
    async fn wait(&self, at_most: Duration) {
        tokio::time::sleep(at_most).await;
    }

    /// Extends leases, and returns the receipts whose lease is lost.
    async fn renew(&self, receipts: &[Receipt]) -> BackendResult<Vec<Receipt>>;

    /// Ends claims, with one result for each. After an error the same settlement may be tried again.
    async fn settle(&self, settlements: &[Settlement]) -> Vec<BackendResult<Settled>>;

    /// Ends the consumption in good order. After a crash it is never called.
    async fn close(&self) {}
}

/// Walks once over the unclaimed messages that a queue held when the walk began, oldest first.
#[async_trait]
pub trait Browser: Send {
    /// The next messages, or none at the end.
    async fn next_page(&mut self) -> BackendResult<Vec<Delivery>>;

    /// Removes or replaces listed messages. One that a worker has claimed since is [`Settled::Lost`].
    async fn settle(&mut self, settlements: &[Settlement]) -> Vec<BackendResult<Settled>>;

    /// Ends the walk in good order. After an error it is never called.
    async fn close(&mut self) {}
}

/// What a transport can do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// It delivers higher priorities first.
    pub priorities: bool,
    /// It can store messages in the application's transaction.
    pub transactions: bool,
    /// How long a claim lasts unless it is renewed. `None` if claims do not expire.
    pub lease: Option<Duration>,
    /// Released messages come back in no fixed order, so a worker that must keep order fetches none ahead.
    pub release_reorders: bool,
    /// How long after its due time a delayed message may still be on its way.
    pub lateness: Duration,
    /// How many more sends are worth starting while one waits for its answer.
    pub overlapping_sends: usize,
    /// Its messages live in this process, so sends need no batching and are not durable.
    pub in_process: bool,
}

impl Capabilities {
    pub(crate) fn patience(self) -> Patience {
        Patience::for_lease(self.lease)
    }
}

/// A message to store.
#[derive(Clone, Debug)]
pub struct Outgoing {
    /// Its bytes.
    pub encoded: Encoded,
    /// When it may be delivered. Retries depend on this. A coarse clock rounds it up.
    pub due: Due,
    /// From 0 to 9.
    pub priority: u8,
}

/// How much one claim may take.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// The most messages. Never zero.
    pub count: usize,
    /// The claim stops with the message whose body reaches this total.
    pub bytes: usize,
}

impl Limit {
    /// How many of the messages with these body sizes fit.
    pub fn admits(self, sizes: impl IntoIterator<Item = usize>) -> usize {
        let mut total = 0;
        let has_room = |size: &usize| {
            let before = total;
            total += size;
            before == 0 || before < self.bytes
        };
        sizes.into_iter().take(self.count).take_while(has_room).count()
    }
}

/// What a claim took.
#[derive(Debug, Default)]
pub struct Claim {
    /// The messages, in the order to run them.
    pub deliveries: Vec<Delivery>,
    /// Whether more may be due already.
    pub more: bool,
}

/// A stored message in a worker's hands.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// Names this claim of it.
    pub receipt: Receipt,
    /// Its bytes, as they were sent.
    pub encoded: Encoded,
    /// The priority that it was sent with.
    pub priority: u8,
    /// When it became due, if the backend knows.
    pub due_at: Option<Timestamp>,
    /// If its last claim ended without being settled, the company that claim was made in.
    /// A backend that cannot tell says [`Company::Alone`].
    pub lapsed: Option<Company>,
}

impl Delivery {
    /// The same message, to be stored anew.
    pub(crate) fn into_outgoing(self, due: Due) -> Outgoing {
        Outgoing { encoded: self.encoded, due, priority: self.priority }
    }
}

/// Whether a worker holds other messages beside a claim. Only a lapse while alone counts against a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Company {
    /// It may.
    Shared,
    /// It holds this one message, and runs nothing else.
    Alone,
}

/// Names one claim of one message, so that a late worker cannot settle its successor's claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Receipt {
    /// Which claim.
    pub claim: u64,
    /// Which message.
    pub message: u64,
}

/// How one claim ends.
#[derive(Clone)]
pub struct Settlement {
    /// The claim.
    pub receipt: Receipt,
    /// What becomes of the message.
    pub action: Action,
}

/// What becomes of a claimed message.
#[derive(Clone)]
pub enum Action {
    /// It is removed.
    Ack,
    /// It is available again, in its old place and not as lapsed.
    Release,
    /// These are stored, and then it is removed: in one commit where the backend can.
    Replace(Vec<Replacement>),
}

/// A message that takes the place of a claimed one.
#[derive(Clone)]
pub struct Replacement {
    /// Another queue for which [`Transport::commits_with`] holds, or `None` for the same queue.
    pub target: Option<Arc<dyn Transport>>,
    /// The message.
    pub message: Outgoing,
}

/// The answer to a settlement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settled {
    /// It took effect.
    Done,
    /// The claim was no longer this worker's, and nothing changed.
    Lost,
}

/// How many messages a queue holds. A figure is `None` where the backend cannot tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Due, and not under a live lease.
    pub ready: Option<u64>,
    /// Not yet due.
    pub delayed: Option<u64>,
    /// Under a live lease.
    pub in_flight: Option<u64>,
    /// How long the oldest ready message has been due; zero if none is ready.
    pub oldest_age: Option<Duration>,
}
