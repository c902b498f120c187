//! One trigger of a function or a recurring message: as it is written, and checked.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use msgq_trigger::{Missed, Part, Trigger, Written};
use serde::{Deserialize, Serialize};

use super::Tick;
use crate::bus::{Core, Sender, unique};
use crate::flow::unique::Key;
use crate::message::stamp::{BusNameStamp, DestinationStamp, ScheduledStamp};
use crate::message::{Due, Envelope, Error, MessageType, Result, text};
use crate::serializer::Json;
use crate::store::digest;
use crate::transport::{Endpoint, Order, Outgoing};

const MAX_NAME: usize = 200;

/// What attributes, `messenger.yaml` and the store all say of a task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Definition {
    pub name: String,
    pub is_periodic: bool,
    pub trigger: String,
    pub timezone: Option<String>,
    pub from: Option<String>,
    pub until: Option<String>,
    pub jitter: Duration,
    /// How many missed runs are made up.
    pub catch_up: u32,
    pub overlap: bool,
    pub transport: Option<String>,
    pub bus: Option<String>,
    /// The type's name and the JSON. A function has none.
    pub message: Option<(String, String)>,
    /// Set if it was added while running.
    pub added_at: Option<Timestamp>,
}

pub(crate) struct Task {
    pub schedule: String,
    pub definition: Definition,
    pub trigger: Trigger,
    /// A changed trigger has another, so it starts afresh instead of making up times that it never had.
    pub id: String,
    pub message: Option<&'static MessageType>,
}

impl Definition {
    pub fn new(name: String, is_periodic: bool, trigger: String) -> Self {
        let (timezone, from, until, jitter, overlap, transport, bus, message, added_at) = Default::default();
        let catch_up = Missed::default().count();
        Self {
            name,
            is_periodic,
            trigger,
            timezone,
            from,
            until,
            jitter,
            catch_up,
            overlap,
            transport,
            bus,
            message,
            added_at,
        }
    }
}

impl Task {
    /// An error names the key that is wrong, and says why.
    pub fn new(
        schedule: &str,
        definition: Definition,
        messages: &[&'static MessageType],
    ) -> Result<Arc<Self>, (&'static str, String)> {
        let Definition { name, is_periodic, trigger: text, timezone, from, until, added_at, .. } = &definition;
        if name.trim().is_empty() || name.len() > MAX_NAME {
            return Err(("name", format!("a name has from 1 to {MAX_NAME} bytes")));
        }
        let [timezone, from, until] = [timezone, from, until].map(Option::as_deref);
        let written = Written { is_periodic: *is_periodic, text, name, timezone, from, until };
        let trigger = written.parse().map_err(|(part, why)| match part {
            Part::Text => (if *is_periodic { "every" } else { "cron" }, why),
            Part::Timezone => ("timezone", why),
            Part::From => ("from", why),
            Part::Until => ("until", why),
        })?;
        let check = |(kind, json): &(String, String)| {
            let kind = MessageType::find(messages, kind).map_err(|why| ("message", why))?;
            Json::read(kind, json.as_bytes()).map(|_| kind).map_err(|why| ("body", why))
        };
        let message = definition.message.as_ref().map(check).transpose()?;
        let added_at = added_at.map(|time| time.to_string()).unwrap_or_default();
        let id = digest(&[schedule, name, &trigger.to_string(), &added_at]);
        Ok(Arc::new(Self { schedule: schedule.into(), definition, trigger, id, message }))
    }

    pub fn name(&self) -> &str {
        &self.definition.name
    }

    pub fn transport_name(&self) -> String {
        super::transport_name(&self.schedule)
    }

    /// The message for one run.
    pub fn envelope(&self, due_at: Timestamp) -> Result<Envelope> {
        let Definition { name, message, bus, overlap, .. } = &self.definition;
        let mut envelope = match self.message.zip(message.as_ref()) {
            Some((kind, (_, json))) => Json::read(kind, json.as_bytes()).map_err(Error::Config)?,
            None => Envelope::new(Tick::new(due_at)).with(DestinationStamp { destination: name.clone() }),
        };
        bus.iter().for_each(|bus| envelope.add(BusNameStamp::new(bus)));
        Ok(envelope.with(ScheduledStamp {
            task: name.clone(),
            due_at,
            trigger: self.id.clone(),
            may_overlap: *overlap,
        }))
    }

    /// Where its messages go: its `transport`, or else their route. None means the schedule's own transport.
    pub fn targets(&self, core: &Core) -> Result<Vec<Arc<Endpoint>>, String> {
        let unknown = |name| text::unknown("transport", name, core.senders.keys().map(|name| &**name));
        let senders = match self.definition.transport.as_deref().filter(|_| !core.is_bare_test()) {
            Some(name) => std::slice::from_ref(core.senders.get(name).ok_or_else(|| unknown(name))?),
            None => {
                self.message.and_then(|kind| core.routes.get(&kind.stored.id)).map_or(&[][..], |route| &route.senders)
            }
        };
        let queue =
            |sender: &Sender| if let Sender::Queue(endpoint) = sender { Some(Arc::clone(endpoint)) } else { None };
        Ok(senders.iter().filter_map(queue).collect())
    }

    /// Stores the message for one run. `own` is the schedule's transport.
    pub async fn send(&self, core: &Arc<Core>, own: &Arc<Endpoint>, due_at: Timestamp, jitter: Duration) -> Result<()> {
        let (envelope, targets) = (self.envelope(due_at)?, self.targets(core).map_err(Error::Config)?);
        let due = if jitter.is_zero() { Due::NOW } else { Due::At(Due::After(jitter).from(due_at)) };
        for target in if targets.is_empty() { std::slice::from_ref(own) } else { &targets } {
            let mut encoded = target.encode(&envelope)?;
            let key = unique::attach(core, target, &envelope, targets.len() > 1, &mut encoded.headers)?;
            let send = pin!(target.send(Outgoing { encoded, due, priority: 0 }, Order::Any));
            if Key::send(key.map(|key| (key, jitter)), send).await? {
                let (target, envelope) = (Arc::clone(target), envelope.clone());
                core.aside(move |core| core.note_sent(&target, &envelope)).await;
            }
        }
        Ok(())
    }

    /// Says why its messages could not be sent or handled.
    pub fn check(&self, core: &Arc<Core>) -> Result<(), String> {
        let (targets, envelope) =
            (self.targets(core)?, self.envelope(core.clock.now()).map_err(|why| why.to_string())?);
        let buses = self.definition.bus.iter().map(|bus| crate::bus::Bus::find(core, bus).map(drop));
        let encodings = targets.iter().map(|target| target.encode(&envelope).map(drop));
        buses.chain(encodings).collect::<Result<()>>().map_err(|why| why.to_string())?;
        let has_handler = core.routes.get(&envelope.kind.stored.id).is_some_and(|route| !route.handlers.is_empty());
        if targets.is_empty() && !has_handler && core.buses.iter().all(|bus| !bus.allow_no_handlers) {
            return Err(format!("`{}` has no handler; {}", envelope.message_name(), text::UNLINKED_HINT));
        }
        Ok(())
    }

    /// The same on every worker, and each time a test runs.
    pub fn jitter(&self, due_at: Timestamp) -> Duration {
        let seed = digest(&[&self.id, &due_at.to_string()])
            .bytes()
            .fold(0, |seed: u64, byte| seed.rotate_left(5) ^ u64::from(byte));
        self.definition.jitter.mul_f64(fastrand::Rng::with_seed(seed).f64())
    }
}
