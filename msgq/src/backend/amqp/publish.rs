//! Publishing: persistent, mandatory and confirmed, with a whole batch in flight.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::protocol::AMQPSoftError;
use lapin::types::ShortString;
use lapin::{Channel, Confirmation, PublisherConfirm};
use parking_lot::Mutex;

use super::broker::{Broker, all_in_order, failure, short, soft_error};
use super::delay::{self, To};
use super::topology::{Queue, Topology};
use super::wire;
use crate::message::{Clock, MessageId};
use crate::serializer::headers;
use crate::transport::{BackendError, BackendErrorKind, BackendResult, Backoff, Outgoing};

/// While another client is creating a quorum queue, declaring it succeeds and publishing to it is refused.
const QUORUM_START: Duration = Duration::from_secs(5);

pub(super) struct Publisher {
    pub broker: Arc<Broker>,
    pub topology: Topology,
    /// Names the queue that a message came from, so that a retry or replay returns only there.
    pub queue_header: String,
    pub released: super::subscription::Released,
    /// Outside the lock, so that a failed call can clear it without waiting for a declaration that hangs.
    is_declared: AtomicBool,
    /// A second declaration returns while the first still creates a quorum queue, and consuming then closes the connection.
    declaring: tokio::sync::Mutex<()>,
    /// When it last declared a quorum queue.
    quorum_declared_at: Mutex<Option<Instant>>,
    cascade: tokio::sync::Mutex<Cascade>,
    without_priorities: tokio::sync::OnceCell<Option<String>>,
    /// A batch has its channel to itself. One that failed or timed out is not put back.
    resting: Mutex<Vec<(Channel, usize)>>,
}

/// The parts of the delay cascade that are known to exist.
#[derive(Default)]
struct Cascade {
    levels: u32,
    exits: HashSet<String>,
}

/// One message, ready for the wire.
struct Publish<'a> {
    exchange: ShortString,
    key: ShortString,
    id: Option<ShortString>,
    wire: wire::Wire<'a>,
    /// Of several queues, those that took a refused message would get it again.
    has_one_queue: bool,
}

impl Publisher {
    pub fn new(broker: Arc<Broker>, topology: Topology) -> Self {
        Self {
            broker,
            queue_header: format!("msgq-queue-{}", topology.transport),
            topology,
            released: Default::default(),
            is_declared: AtomicBool::new(false),
            declaring: Default::default(),
            quorum_declared_at: Mutex::default(),
            cascade: Default::default(),
            without_priorities: Default::default(),
            resting: Mutex::default(),
        }
    }

    fn note_quorum_declared(&self) {
        *self.quorum_declared_at.lock() = Some(Instant::now());
    }

    /// Declares the queue from which a suspect of `queue` is taken to run alone.
    pub async fn ensure_cell(&self, queue: &str) -> BackendResult<()> {
        if self.topology.auto_setup {
            delay::declare_cell(&self.broker, queue).await?;
            self.note_quorum_declared();
        }
        Ok(())
    }

    pub async fn ensure(&self) -> BackendResult<()> {
        let _one_at_a_time = self.declaring.lock().await;
        if self.topology.auto_setup && !self.is_declared.load(Ordering::Relaxed) {
            self.topology.declare(&self.broker).await?;
            if self.topology.queues.iter().any(Queue::is_quorum) {
                self.note_quorum_declared();
            }
            self.is_declared.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// The broker may have come back empty.
    pub async fn forget_declarations(&self) {
        self.is_declared.store(false, Ordering::Relaxed);
        *self.cascade.lock().await = Cascade::default();
    }

    pub async fn send(&self, messages: &[&Outgoing]) -> Vec<BackendResult<()>> {
        self.send_to(None, messages).await
    }

    /// With a `queue`, straight there.
    pub async fn send_to(&self, queue: Option<&str>, messages: &[&Outgoing]) -> Vec<BackendResult<()>> {
        let limit = self.topology.confirm_timeout;
        let sent = tokio::time::timeout(limit, self.send_patiently(queue, messages)).await.unwrap_or_else(|_| {
            Err(BackendError::unavailable(format!(
                "no confirmation within {limit:?}, perhaps for a broker's alarm; the outcome is unknown"
            )))
        });
        match sent {
            Ok(results) => results,
            // One message, such as an oversize one, has closed the channel on all.
            Err(error) if error.kind() == BackendErrorKind::Refused && messages.len() > 1 => {
                let (first, second) = messages.split_at(messages.len() / 2);
                [Box::pin(self.send_to(queue, first)).await, Box::pin(self.send_to(queue, second)).await].concat()
            }
            Err(error) => {
                self.forget_declarations().await;
                vec![Err(error); messages.len()]
            }
        }
    }

    async fn channel(&self) -> BackendResult<(Channel, usize)> {
        let resting = self.resting.lock().pop();
        match resting {
            Some(open) if open.0.status().connected() => return Ok(open),
            Some(_) => self.forget_declarations().await,
            None => {}
        }
        let (channel, frame_max) = self.broker.publishing_channel().await?;
        channel.confirm_select(ConfirmSelectOptions::default()).await.map_err(failure)?;
        Ok((channel, frame_max))
    }

    /// Sends again what a quorum queue that may still be starting has refused.
    async fn send_patiently(
        &self,
        queue: Option<&str>,
        messages: &[&Outgoing],
    ) -> BackendResult<Vec<BackendResult<()>>> {
        let (mut answers, mut backoff) = (self.try_send(queue, messages).await?, Backoff::default());
        let may_be_starting = || self.quorum_declared_at.lock().is_some_and(|time| time.elapsed() < QUORUM_START);
        loop {
            let (refused, again): (Vec<_>, Vec<&Outgoing>) =
                (answers.iter_mut().zip(messages)).filter(|(answer, _)| matches!(answer, Ok(false))).unzip();
            if again.is_empty() || !may_be_starting() {
                break;
            }
            tokio::time::sleep(backoff.next()).await;
            refused.into_iter().zip(self.try_send(queue, &again).await?).for_each(|(old, new)| *old = new);
        }
        Ok(answers.into_iter().map(|is_taken| is_taken?.then_some(()).ok_or_else(not_taken)).collect())
    }

    /// Tells for each message whether it was taken. One that was not is safe to send again.
    async fn try_send(&self, queue: Option<&str>, messages: &[&Outgoing]) -> BackendResult<Vec<BackendResult<bool>>> {
        let (channel, frame_max) = self.channel().await?;
        self.ensure().await?;
        let mut prepared = Vec::with_capacity(messages.len());
        for message in messages {
            prepared.push(match self.prepare(queue, message, frame_max).await {
                Err(error) if error.kind() != BackendErrorKind::Refused => return Err(error),
                result => result,
            });
        }

        let sent = all_in_order(prepared.iter_mut().flatten().map(|publish| publish.start(&channel))).await;
        let answers = all_in_order(sent.into_iter().map(async |confirm| confirm?.await)).await;
        // Every publish after the one that closed the channel fails too, with no reason of its own.
        if let Some(error) =
            answers.iter().filter_map(|answer| answer.as_ref().err()).max_by_key(|error| soft_error(error).is_some())
        {
            let is_refusal = soft_error(error) == Some(&AMQPSoftError::PRECONDITIONFAILED);
            return Err(if is_refusal { BackendError::refused(error) } else { failure(error.clone()) });
        }
        self.resting.lock().push((channel, frame_max));
        Ok(results(prepared, answers.into_iter().flatten().collect()))
    }

    async fn prepare<'a>(
        &self,
        queue: Option<&str>,
        message: &'a Outgoing,
        frame_max: usize,
    ) -> BackendResult<Publish<'a>> {
        let (own, Topology { exchange, queues, .. }) = (&message.encoded.headers, &self.topology);
        let origin = own.get(&self.queue_header).filter(|name| queues.iter().any(|queue| queue.name == **name));
        // A parked message's key is for the exchange that it came through. Here it would lead nowhere, or back.
        let is_parked = own.contains_key(headers::PARKED);
        let key = own.get(headers::ROUTING_KEY).filter(|_| !is_parked).unwrap_or(&exchange.default_key);
        let keeper = queues.first().filter(|_| is_parked && key.is_empty() && !exchange.is_fanout());
        let (to, exchange, key) = match queue.or(origin.or(keeper.map(|queue| &queue.name)).map(String::as_str)) {
            Some(queue) => (To::Queue(queue), "", queue),
            // The default exchange routes by queue name, so a key that came with the message means nothing there.
            None if exchange.name.is_empty() && !exchange.default_key.is_empty() => {
                (To::Queue(&exchange.default_key), "", &*exchange.default_key)
            }
            None if exchange.name.is_empty() => (To::Queue(key), "", &**key),
            None => (To::Exchange(&exchange.name), &*exchange.name, &**key),
        };
        // A message that is only being moved keeps its priority, whatever that means where it goes.
        if message.priority > 0 && !own.keys().any(|name| name.starts_with("msgq-queue-")) {
            self.check_priorities().await?;
        }

        let (mut wire, mut exchange) = (wire::write(message, frame_max, false)?, short(exchange)?);
        let delay = Clock::default().wait_for(message.due);
        let has_one_queue = matches!(to, To::Queue(_)) || queues.len() <= 1 || !delay.is_zero();
        if !delay.is_zero() {
            let level = delay::route(delay, &to, &mut wire.headers)?;
            self.ensure_cascade(level + 1, &to).await?;
            exchange = short(&delay::level_name(&self.topology, Some(level)))?;
        }
        if wire.properties.message_id().is_none() {
            wire.properties = wire.properties.with_message_id(short(&MessageId::generate().to_string())?);
        }
        wire.properties = wire.properties.with_headers(std::mem::take(&mut wire.headers));
        Ok(Publish { exchange, key: short(key)?, id: wire.properties.message_id().clone(), wire, has_one_queue })
    }

    async fn check_priorities(&self) -> BackendResult<()> {
        let lack = self.without_priorities.get_or_try_init(|| self.topology.lack_of_priorities(&self.broker)).await?;
        lack.clone().map_or(Ok(()), |why| Err(BackendError::refused(why)))
    }

    async fn ensure_cascade(&self, levels: u32, to: &To<'_>) -> BackendResult<()> {
        if !self.topology.auto_setup {
            return Ok(());
        }
        let (mut known, exit) = (self.cascade.lock().await, to.exit_name());
        if known.levels < levels {
            delay::declare(&self.broker, &self.topology, known.levels..levels).await?;
            self.note_quorum_declared();
            known.levels = levels;
        }
        if !known.exits.contains(&exit) {
            delay::declare_exit(&self.broker, &self.topology, to).await?;
            known.exits.insert(exit);
        }
        Ok(())
    }
}

impl Publish<'_> {
    fn start<'a>(&'a mut self, channel: &'a Channel) -> impl Future<Output = lapin::Result<PublisherConfirm>> {
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let properties = std::mem::take(&mut self.wire.properties);
        channel.basic_publish(self.exchange.clone(), self.key.clone(), options, &self.wire.body, properties)
    }
}

/// lapin may pair a returned message with a neighbour's confirmation, so they are matched by id.
fn results(prepared: Vec<BackendResult<Publish<'_>>>, answers: Vec<Confirmation>) -> Vec<BackendResult<bool>> {
    let mut acks = answers.iter().map(Confirmation::is_ack).collect::<Vec<_>>().into_iter();
    let returned = answers.into_iter().filter_map(Confirmation::take_message);
    let returned: HashSet<_> = returned.map(|message| message.delivery.properties.message_id().clone()).collect();
    let result = |publish: BackendResult<Publish<'_>>| {
        let (Publish { exchange, key, id, has_one_queue, .. }, is_taken) = (publish?, acks.next() == Some(true));
        if returned.contains(&id) {
            return Err(BackendError::refused(format!("exchange `{exchange}` has no queue bound for the key `{key}`")));
        }
        if is_taken || has_one_queue { Ok(is_taken) } else { Err(not_taken()) }
    };
    prepared.into_iter().map(result).collect()
}

fn not_taken() -> BackendError {
    BackendError::refused("the broker refused the message; its queue may be full")
}
