//! How a message maps to AMQP's properties and headers.

use jiff::Timestamp;
use lapin::BasicProperties;
use lapin::message::Delivery as AmqpDelivery;
use lapin::types::{AMQPValue, FieldTable, ShortString};

use super::broker::short;
use super::delay;
use super::topology::string;
use crate::serializer::{Encoded, Headers, StampCodec, TYPE_HEADER, headers};
use crate::transport::{BackendError, BackendResult, Outgoing};

const PERSISTENT: u8 = 2;
pub(super) const CONTENT_TYPE: &str = "Content-Type";
/// Says how many bytes at the start of the body are headers, as JSON, that did not fit a frame.
const SPILLED: &str = "msgq-spilled";
/// For the properties, and the headers of a delay and of the broker's dead-lettering.
const FRAME_RESERVE: usize = 3500;
/// These travel as properties.
const PROPERTIES: [&str; 3] = [CONTENT_TYPE, headers::REPLY_TO, headers::CORRELATION_ID];

/// The broker routes copies by these, and closes the channel unless they are lists.
const COPIES: [&str; 2] = ["CC", "BCC"];

type Setter = fn(BasicProperties, ShortString) -> BasicProperties;

pub(super) struct Wire<'a> {
    pub properties: BasicProperties,
    pub headers: FieldTable,
    pub body: std::borrow::Cow<'a, [u8]>,
}

/// Headers that overflow their frame would close the whole connection, so they move into the body.
pub(super) fn write(message: &Outgoing, frame_max: usize, is_reply: bool) -> BackendResult<Wire<'_>> {
    let Encoded { body, headers: all } = &message.encoded;
    if COPIES.iter().any(|name| all.contains_key(*name)) {
        return Err(BackendError::refused("RabbitMQ reserves the headers `CC` and `BCC`; choose another name"));
    }
    let own = all.iter().filter(|(name, _)| !PROPERTIES.contains(&name.as_str()));
    let size: usize = own.clone().map(|(name, value)| name.len() + value.len() + 8).sum();
    let (mut table, mut body) = (FieldTable::default(), std::borrow::Cow::from(body));
    if size + FRAME_RESERVE <= frame_max && own.clone().all(|(name, _)| name.len() <= 255) {
        for (name, value) in own {
            table.insert(short(name)?, string(value));
        }
    } else {
        let json =
            serde_json::to_vec(&own.collect::<std::collections::BTreeMap<_, _>>()).map_err(BackendError::refused)?;
        table.insert(SPILLED.into(), string(&json.len().to_string()));
        body = [&json, &*body].concat().into();
    }
    Ok(Wire { properties: properties(all, message.priority, is_reply)?, headers: table, body })
}

fn properties(all: &Headers, priority: u8, is_reply: bool) -> BackendResult<BasicProperties> {
    let mut properties = BasicProperties::default();
    properties = properties.with_content_type(short(all.get(CONTENT_TYPE).map_or("application/json", String::as_str))?);
    if !is_reply {
        let now = Timestamp::now();
        properties = properties.with_timestamp(now.as_second().unsigned_abs());
        // A request is worth nothing once its caller has given up, so it is not written to disk.
        let left = |time: i64| time.saturating_sub(now.as_millisecond()).clamp(1, i32::MAX.into());
        properties = match all.get(headers::EXPIRES_AT).and_then(|time| time.parse().ok()) {
            Some(time) => properties.with_expiration(short(&left(time).to_string())?),
            None => properties.with_delivery_mode(PERSISTENT),
        };
    }
    let optional: [(_, Setter); 3] = [
        (StampCodec::id(all), BasicProperties::with_message_id),
        (all.get(headers::REPLY_TO).map(String::as_str), BasicProperties::with_reply_to),
        (all.get(headers::CORRELATION_ID).map(String::as_str), BasicProperties::with_correlation_id),
    ];
    for (value, set) in optional {
        if let Some(value) = value {
            properties = set(properties, short(value)?);
        }
    }
    Ok(if priority > 0 { properties.with_priority(priority) } else { properties })
}

/// Leaves out the broker's own notes: with `x-death` kept, it would take a second delay for a cycle, and drop the message.
pub(super) fn read(delivery: AmqpDelivery) -> Encoded {
    let (properties, mut body) = (&delivery.properties, delivery.data);
    let is_note = |name: &str| {
        [delay::HEADER_PREFIX, "x-death", "x-first-death", "x-last-death", "x-delivery-count", "x-acquired-count"]
            .iter()
            .any(|note| name.starts_with(note))
            || COPIES.contains(&name)
    };
    let own = properties.headers().iter().flat_map(FieldTable::inner).filter(|(name, _)| !is_note(name.as_str()));
    let mut all = Headers::new();
    all.extend(own.map(|(name, value)| (name.as_str().into(), text(value))));

    let spilled = all.get(SPILLED).and_then(|size| size.parse().ok());
    if let Some((size, spilled)) =
        spilled.and_then(|size| Some((size, serde_json::from_slice(body.get(..size)?).ok()?)))
    {
        body.drain(..size);
        all = spilled;
    }
    let content_type = properties.content_type().as_ref().filter(|kind| kind.as_str() != "application/json");
    let optional = [
        (CONTENT_TYPE, content_type),
        (headers::REPLY_TO, properties.reply_to().as_ref()),
        (headers::CORRELATION_ID, properties.correlation_id().as_ref()),
        (TYPE_HEADER, properties.kind().as_ref()),
        (headers::ROUTING_KEY, Some(&delivery.routing_key).filter(|_| !delivery.exchange.as_str().is_empty())),
    ];
    for (name, value) in optional {
        if let Some(value) = value.filter(|value| !value.as_str().is_empty()) {
            all.entry(name.into()).or_insert_with(|| value.as_str().into());
        }
    }
    Encoded { body, headers: all }
}

pub(super) fn header<'a>(delivery: &'a AmqpDelivery, name: &str) -> Option<&'a AMQPValue> {
    delivery.properties.headers().as_ref()?.inner().get(name)
}

/// Another client's header of any type, as text.
pub(super) fn text(value: &AMQPValue) -> String {
    match value {
        AMQPValue::LongString(text) => String::from_utf8_lossy(text.as_bytes()).into_owned(),
        AMQPValue::ShortString(text) => text.to_string(),
        other => {
            let tagged = serde_json::to_value(other).unwrap_or_default();
            tagged.as_object().and_then(|tagged| tagged.values().next()).map(ToString::to_string).unwrap_or_default()
        }
    }
}
