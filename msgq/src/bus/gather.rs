//! Gathers a worker's messages for a batch handler.
//!
//! Each message passes its middleware by itself, and waits at the handler for the rest of its batch.
//! Meanwhile it steps aside, so that its slot can bring the next one.

use std::any::TypeId;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{BoxFuture, Either, select};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::batch::{Member, Members};
use super::{Bus, Context, Handler, Host, Next, Scope};
use crate::message::{Envelope, HandlerError, HandlerResult};

/// A batch of so many bytes is complete. A worker holds only a few times as much.
const MAX_BYTES: usize = 16 << 20;

/// When a batch is complete.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct BatchSize {
    pub count: usize,
    /// Counted from its first message.
    pub wait: Duration,
}

/// The batches of one worker.
pub(crate) struct Gatherer {
    /// How many batches of one handler may run at once.
    width: usize,
    /// Completes every batch.
    flush: CancellationToken,
    lines: Mutex<FxHashMap<LineKey, Arc<Line>>>,
}

/// The message, the handler and the bus.
type LineKey = (TypeId, &'static str, usize);

/// One message's way into the worker's batches.
pub(crate) struct Entrance {
    gatherer: Arc<Gatherer>,
    /// The size of the message.
    bytes: usize,
    has_joined: Notify,
}

struct Line {
    /// A permit for each message that may be in a batch.
    room: Arc<Semaphore>,
    /// One for each batch that may run.
    turns: Arc<Semaphore>,
    open: Mutex<Option<Open>>,
}

struct Open {
    members: mpsc::UnboundedSender<Joined>,
    count: usize,
    bytes: usize,
    run: Weak<Run>,
}

type Joined = (Arc<Member>, OwnedSemaphorePermit);

/// A batch's task, which is cancelled with the last of its messages.
struct Run {
    _task: AbortOnDropHandle<()>,
    ended: tokio::sync::watch::Receiver<bool>,
}

impl Gatherer {
    pub fn new(width: usize, flush: CancellationToken) -> Arc<Self> {
        Arc::new(Self { width, flush, lines: Mutex::default() })
    }

    pub fn entrance(self: &Arc<Self>, bytes: usize) -> Entrance {
        Entrance { gatherer: Arc::clone(self), bytes, has_joined: Notify::new() }
    }

    fn line(&self, key: LineKey, size: BatchSize) -> Arc<Line> {
        let new = || {
            let [room, turns] = [self.width * size.count, self.width].map(|permits| Arc::new(Semaphore::new(permits)));
            Arc::new(Line { room, turns, open: Mutex::default() })
        };
        Arc::clone(self.lines.lock().entry(key).or_insert_with(new))
    }
}

impl Host {
    /// Runs an attempt to its end, or gives it back once its message waits in a batch.
    pub async fn until_aside<'a, T>(&self, attempt: BoxFuture<'a, T>) -> Result<T, BoxFuture<'a, T>> {
        let Some(entrance) = &self.batches else { return Ok(attempt.await) };
        match select(attempt, std::pin::pin!(entrance.has_joined.notified())).await {
            Either::Left((outcome, _)) => Ok(outcome),
            Either::Right(((), attempt)) => Err(attempt),
        }
    }
}

/// Returns the message's own result. Outside a worker, its batch has no other.
pub(super) async fn handle(next: Next<'_>, handler: &Handler, size: BatchSize, envelope: &Envelope) -> HandlerResult {
    let member = Member::new(envelope.clone());
    match next.call.host.and_then(|host| Some((host, host.batches.as_ref()?))) {
        Some((host, entrance)) => {
            let line = entrance.gatherer.line((envelope.kind.stored.id, handler.name, next.bus.index), size);
            let joined = (Arc::clone(&member), Arc::clone(&line.room).acquire_owned().await?);
            let batch = Gathering { bus: next.bus.clone(), host: Arc::clone(host), handler: handler.name, size };
            let run = line.join(joined, batch, entrance);
            entrance.has_joined.notify_one();
            run.ended.clone().wait_for(|has_ended| *has_ended).await.map_err(|_| "its batch was cut short")?;
        }
        None => _ = handler.call(next.context(&envelope.clone().with(Members(vec![Arc::clone(&member)])))).await?,
    }
    member.error.lock().take().map_or(Ok(()), Err)
}

impl Line {
    fn join(&self, mut joined: Joined, batch: Gathering, entrance: &Entrance) -> Arc<Run> {
        let (mut open, size) = (self.open.lock(), batch.size);
        let has_room = |open: &Open| open.count < size.count && open.bytes < MAX_BYTES;
        if let Some(Open { members, count, bytes, run: weak }) = open.take()
            && let Some(run) = weak.upgrade()
        {
            match members.send(joined) {
                Ok(()) => {
                    *open = Some(Open { members, count: count + 1, bytes: bytes + entrance.bytes, run: weak })
                        .filter(has_room);
                    return run;
                }
                Err(refused) => joined = refused.0,
            }
        }
        let ((members, arrivals), (end, ended)) = (mpsc::unbounded_channel(), tokio::sync::watch::channel(false));
        let (turns, flush) = (Arc::clone(&self.turns), entrance.gatherer.flush.clone());
        let task = tokio::spawn(async move {
            let joined = batch.gather(joined, arrivals, &flush).await;
            let _turn = turns.acquire().await;
            batch.run(joined.iter().map(|(member, _)| Arc::clone(member)).collect()).await;
            _ = end.send(true);
        });
        let run = Arc::new(Run { _task: AbortOnDropHandle::new(task), ended });
        *open = Some(Open { members, count: 1, bytes: entrance.bytes, run: Arc::downgrade(&run) }).filter(has_room);
        run
    }
}

struct Gathering {
    bus: Bus,
    host: Arc<Host>,
    handler: &'static str,
    size: BatchSize,
}

impl Gathering {
    async fn gather(
        &self,
        first: Joined,
        mut arrivals: mpsc::UnboundedReceiver<Joined>,
        flush: &CancellationToken,
    ) -> Vec<Joined> {
        // A test's clock stands still, so there the end of a drain completes a batch.
        let wait = if self.bus.core.recorder.is_some() { Duration::MAX } else { self.size.wait };
        let mut joined = vec![first];
        let fill = async { while arrivals.recv_many(&mut joined, self.size.count).await > 0 {} };
        flush.run_until_cancelled(tokio::time::timeout(wait, fill)).await;
        arrivals.close();
        while arrivals.recv_many(&mut joined, self.size.count).await > 0 {}
        joined
    }

    /// The handler's dispatches belong to the whole batch, and not to any one message's attempt.
    async fn run(&self, members: Vec<Arc<Member>>) {
        let mut envelope = members[0].envelope.clone().with(Members(members.clone()));
        let scope = Scope::new(envelope.correlation_id(), Some(&self.host), None);
        let result: HandlerResult = async {
            let mut handlers = self.bus.core.route(&envelope)?.into_iter().flat_map(|route| &route.handlers);
            let handler = handlers.find(|handler| handler.name == self.handler).ok_or("its handler is gone")?;
            scope.enter(handler.call(Context { envelope: &envelope, bus: &self.bus, scope: &scope })).await?;
            scope.release(scope.close(), None, &mut envelope, false, Ok(())).await.map_err(HandlerError::from)
        }
        .await;
        scope.close();
        if let Err(error) = result {
            members.iter().for_each(|member| _ = member.error.lock().get_or_insert_with(|| error.copy()));
        }
    }
}
