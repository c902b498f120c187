//! Where a process waits for the replies to its requests.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Action, BackendResult, Backoff, Claim, Company, Io, Limit, Receiver, Settlement, Transport};
use crate::message::MessageId;
use crate::serializer::{Encoded, headers};

/// The start of every reply queue's name.
pub(crate) const REPLY_PREFIX: &str = "msgq.reply.";
/// How long reading goes on after the last call has ended, to clear away late replies.
const LINGER: Duration = Duration::from_secs(5);

const MAX_PENDING: usize = 100_000;

/// Reads one process's reply queue.
#[async_trait]
pub(crate) trait ReplySource: Send + Sync + 'static {
    /// Returns once a reply that is sent will be kept. `None` if that holds already.
    fn prepare(&self) -> Option<futures_util::future::BoxFuture<'static, BackendResult<()>>> {
        None
    }

    /// Takes the replies that have come, after waiting briefly for some.
    async fn next(&self) -> BackendResult<Vec<Encoded>>;
}

/// One process's reply queue, and the calls that wait on it.
pub struct Inbox {
    address: String,
    source: Box<dyn ReplySource>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    waiting: HashMap<String, oneshot::Sender<Encoded>>,
    calls: u64,
    strays: u64,
    is_reading: bool,
}

/// The requests of one process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReplyStats {
    /// Calls that wait for their reply.
    pub pending: usize,
    /// Replies that were dropped because no call waited for them: late, repeated, or with no id.
    pub strays: u64,
}

/// One call's place in the inbox, which it gives up when dropped.
pub(crate) struct Pending {
    pub correlation_id: String,
    pub reply: oneshot::Receiver<Encoded>,
    inbox: Arc<Inbox>,
}

impl Inbox {
    /// An inbox on a queue of its own, which `transport` makes with [`Transport::reply_queue`].
    pub fn on(transport: &dyn Transport) -> Option<Arc<Self>> {
        let address = Self::new_address();
        let queue = transport.reply_queue(&address)?;
        Some(Self::new(address, QueueSource { queue, receiver: OnceLock::new(), has_more: AtomicBool::new(false) }))
    }

    pub(crate) fn new_address() -> String {
        format!("{REPLY_PREFIX}{}", MessageId::generate())
    }

    pub(crate) fn new(address: String, source: impl ReplySource) -> Arc<Self> {
        Arc::new(Self { address, source: Box::new(source), state: Mutex::default() })
    }

    pub(crate) fn address(&self) -> &str {
        &self.address
    }

    pub(crate) fn stats(&self) -> ReplyStats {
        let state = self.state.lock();
        ReplyStats { pending: state.waiting.len(), strays: state.strays }
    }

    pub(crate) async fn expect(self: &Arc<Self>, io: &Io) -> BackendResult<Pending> {
        if let Some(prepare) = self.source.prepare() {
            io.call(prepare).await?;
        }
        let (correlation_id, (caller, reply)) = (MessageId::generate().to_string(), oneshot::channel());
        let mut state = self.state.lock();
        if state.waiting.len() >= MAX_PENDING {
            return Err(super::BackendError::refused(format!("{MAX_PENDING} requests already wait for their replies")));
        }
        if !state.is_reading {
            io.runtime()?.spawn(Arc::clone(self).read());
            state.is_reading = true;
        }
        state.calls += 1;
        state.waiting.insert(correlation_id.clone(), caller);
        Ok(Pending { correlation_id, reply, inbox: Arc::clone(self) })
    }

    async fn read(self: Arc<Self>) {
        let (mut backoff, mut calls, mut busy_at) = (Backoff::default(), 0, std::time::Instant::now());
        loop {
            let replies = Io::in_time(self.source.next()).await.flatten();
            match &replies {
                Ok(_) => _ = backoff.reset(),
                Err(error) => {
                    tracing::warn!(%error, "cannot read replies; trying again");
                    tokio::time::sleep(backoff.next()).await;
                }
            }
            let mut state = self.state.lock();
            for reply in replies.into_iter().flatten() {
                let caller = reply.headers.get(headers::CORRELATION_ID).and_then(|id| state.waiting.remove(id));
                state.strays += u64::from(caller.is_none_or(|caller| caller.send(reply).is_err()));
            }
            if std::mem::replace(&mut calls, state.calls) != state.calls || !state.waiting.is_empty() {
                busy_at = std::time::Instant::now();
            } else if busy_at.elapsed() > LINGER {
                state.is_reading = false;
                return;
            }
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.inbox.state.lock().waiting.remove(&self.correlation_id);
    }
}

struct QueueSource {
    queue: Arc<dyn Transport>,
    /// Made on the I/O thread.
    receiver: OnceLock<Box<dyn Receiver>>,
    /// Only a new reply ends a wait, so there is none while older ones are left.
    has_more: AtomicBool,
}

#[async_trait]
impl ReplySource for QueueSource {
    async fn next(&self) -> BackendResult<Vec<Encoded>> {
        let receiver = self.receiver.get_or_init(|| self.queue.receiver());
        if !self.has_more.load(Ordering::Relaxed) {
            receiver.wait(Duration::from_secs(1)).await;
        }
        let Claim { deliveries, more } = receiver.claim(Limit { count: 1024, bytes: 4 << 20 }, Company::Shared).await?;
        self.has_more.store(more, Ordering::Relaxed);
        let acks: Vec<_> =
            deliveries.iter().map(|reply| Settlement { receipt: reply.receipt, action: Action::Ack }).collect();
        if !acks.is_empty() {
            receiver.settle(&acks).await;
        }
        Ok(deliveries.into_iter().map(|reply| reply.encoded).collect())
    }
}
