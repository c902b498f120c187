//! RabbitMQ.
//!
//! The lease is the channel: whatever it holds unacknowledged is delivered again when it closes.
//! lapin's own recovery is off. Each call finds its channel dead, and opens a new one.

mod broker;
mod browser;
mod bundle;
mod delay;
mod publish;
mod receiver;
mod replies;
mod session;
mod settings;
mod subscription;
mod topology;
mod turn;
mod wire;

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use broker::Broker;
use publish::Publisher;
use topology::Topology;

use crate::transport::{
    BackendResult, Browser, Capabilities, Inbox, InvalidSetting, Outgoing, Receiver, Stats, Transport,
    TransportSettings,
};

/// The brokers in use. Transports on one share its connections.
#[derive(Default)]
pub(crate) struct Brokers(HashMap<settings::Address, Arc<Broker>>);

impl Brokers {
    pub(super) fn open(&mut self, mut settings: TransportSettings) -> Result<Arc<dyn Transport>, InvalidSetting> {
        let (address, topology) = settings::take(&mut settings)?;
        settings.finish()?;
        let broker = self.0.entry(address.clone()).or_insert_with(|| Broker::new(address));
        Ok(Arc::new(AmqpTransport::new(broker, topology)))
    }
}

#[derive(Clone)]
struct AmqpTransport {
    publisher: Arc<Publisher>,
    /// The queues to consume.
    queues: Arc<[String]>,
}

impl AmqpTransport {
    fn new(broker: &Arc<Broker>, topology: Topology) -> Self {
        let queues = topology.queues.iter().map(|queue| queue.name.clone()).collect();
        Self { publisher: Arc::new(Publisher::new(Arc::clone(broker), topology)), queues }
    }
}

#[async_trait]
impl Transport for AmqpTransport {
    fn capabilities(&self) -> Capabilities {
        let priorities = self.publisher.topology.queues.iter().all(topology::Queue::has_priorities);
        let release_reorders = self.publisher.topology.queues.iter().any(topology::Queue::is_quorum);
        Capabilities {
            priorities,
            release_reorders,
            lateness: delay::LATENESS,
            overlapping_sends: 3,
            ..Capabilities::default()
        }
    }

    async fn send(&self, messages: &[Outgoing]) -> Vec<BackendResult<()>> {
        self.publisher.send(&Vec::from_iter(messages)).await
    }

    fn receiver(&self) -> Box<dyn Receiver> {
        Box::new(receiver::AmqpReceiver::new(self.clone()))
    }

    async fn setup(&self) -> BackendResult<()> {
        let Publisher { broker, topology, .. } = &*self.publisher;
        topology.declare(broker).await?;
        delay::declare(broker, topology, 0..delay::LEVELS).await?;
        if !topology.exchange.name.is_empty() {
            delay::declare_exit(broker, topology, &delay::To::Exchange(&topology.exchange.name)).await?;
        }
        for queue in &*self.queues {
            delay::declare_exit(broker, topology, &delay::To::Queue(queue)).await?;
            delay::declare_cell(broker, queue).await?;
        }
        Ok(())
    }

    async fn check(&self) -> BackendResult<Vec<String>> {
        self.publisher.broker.consuming_channel().await?;
        let fleeting = self.publisher.topology.queues.iter().filter(|queue| !queue.flags.durable);
        Ok(fleeting
            .map(|queue| format!("queue `{}` is not durable, so a restart loses its messages", queue.name))
            .collect())
    }

    /// AMQP tells only how many messages are ready.
    async fn stats(&self) -> BackendResult<Stats> {
        let (broker, mut ready) = (&self.publisher.broker, 0);
        self.publisher.ensure().await?;
        for queue in &*self.queues {
            ready += u64::from(topology::count(&broker.consuming_channel().await?, queue).await?);
        }
        Ok(Stats { ready: Some(ready), ..Stats::default() })
    }

    fn browse(&self) -> Option<Box<dyn Browser>> {
        Some(Box::new(browser::AmqpBrowser::new(self.clone())))
    }

    fn failure_queue(&self) -> Option<Arc<dyn Transport>> {
        Some(Arc::new(Self::new(&self.publisher.broker, self.publisher.topology.for_failures())))
    }

    fn reply_queue(&self, address: &str) -> Option<Arc<dyn Transport>> {
        Some(Arc::new(replies::ReplyQueue { address: address.into(), through: self.clone() }))
    }

    fn inbox(&self) -> Option<Arc<Inbox>> {
        Some(replies::inbox(&self.publisher.broker))
    }

    fn only_queues(&self, names: &[String]) -> Option<Arc<dyn Transport>> {
        let has_all = names.iter().all(|name| self.queues.contains(name));
        has_all.then(|| Arc::new(Self { queues: names.into(), ..self.clone() }) as _)
    }

    fn is_same_queue(&self, other: &dyn Transport) -> bool {
        (other as &dyn Any).downcast_ref::<Self>().is_some_and(|other| {
            Arc::ptr_eq(&self.publisher.broker, &other.publisher.broker)
                && self.queues.iter().any(|name| other.queues.contains(name))
        })
    }
}

/// How long the broker may take to confirm, unless `confirm_timeout` says otherwise.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(20);
