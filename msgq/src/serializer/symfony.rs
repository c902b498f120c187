//! Symfony's JSON format: the PHP class in `type`, and a header for each class of stamp.
//!
//! Everything above the transport sees msgq's own headers. The stamps that both sides know are
//! translated on the way in and out, and all other headers pass untouched.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Encoded, Headers, Json, Serializer, StampCodec, TYPE_HEADER, UnknownType};
use crate::message::{BoxError, Clock, Due, Envelope, MessageType, text};

const STAMP_PREFIX: &str = r"X-Message-Stamp-Symfony\Component\Messenger\Stamp\";
/// Symfony's table and Redis entries hold only text.
const BASE64: &str = "msgq-base64";

/// A stamp that both sides know, by its name on both.
struct Shared {
    name: &'static str,
    /// Gets the headers too, for what Symfony keeps in other stamps.
    read: fn(&Value, &Headers) -> Option<Value>,
    write: fn(&Value) -> Value,
}

const SHARED: [Shared; 6] = [
    Shared {
        name: "BusNameStamp",
        read: |theirs, _| Some(json!({ "bus_name": theirs["busName"].as_str()? })),
        write: |ours| json!({ "busName": ours["bus_name"] }),
    },
    Shared {
        name: "DelayStamp",
        read: |theirs, _| {
            Some(json!({ "due": Due::After(std::time::Duration::from_millis(theirs["delay"].as_u64().unwrap_or(0))) }))
        },
        write: |ours| {
            let due = serde_json::from_value(ours["due"].clone()).unwrap_or(Due::NOW);
            json!({ "delay": Clock::default().wait_for(due).as_millis() })
        },
    },
    Shared {
        name: "RedeliveryStamp",
        read: |theirs, _| {
            Some(
                json!({ "retry_count": u32::try_from(theirs["retryCount"].as_u64()?).ok()?, "redelivered_at": time(&theirs["redeliveredAt"]) }),
            )
        },
        write: |ours| json!({ "retryCount": ours["retry_count"], "redeliveredAt": time(&ours["redelivered_at"]).strftime("%FT%T+00:00").to_string() }),
    },
    Shared {
        name: "ErrorDetailsStamp",
        read: |theirs, _| Some(json!({ "message": text::shorten(theirs["exceptionMessage"].as_str()?.into(), 4099) })),
        write: |ours| json!({ "exceptionClass": "RuntimeException", "exceptionCode": 0, "exceptionMessage": ours["message"] }),
    },
    Shared {
        name: "HandledStamp",
        read: |theirs, _| Some(json!({ "handler_name": theirs["handlerName"].as_str()? })),
        write: |ours| json!({ "result": null, "handlerName": ours["handler_name"] }),
    },
    Shared {
        name: "SentToFailureTransportStamp",
        read: |theirs, headers| {
            let retries = list(headers, "RedeliveryStamp").unwrap_or_default();
            let counted =
                retries.iter().filter_map(|retry| retry["retryCount"].as_u64()).max().unwrap_or(0).saturating_add(1);
            Some(json!({
                "original_transport": theirs["originalReceiverName"].as_str()?,
                "failed_at": time(retries.last().map_or(&Value::Null, |retry| &retry["redeliveredAt"])),
                "attempts": u32::try_from(theirs["attempts"].as_u64().unwrap_or(counted)).ok()?,
            }))
        },
        write: |ours| json!({ "originalReceiverName": ours["original_transport"], "attempts": ours["attempts"] }),
    },
];

fn time(text: &Value) -> Timestamp {
    text.as_str().and_then(|text| text.parse().ok()).unwrap_or(Timestamp::UNIX_EPOCH)
}

fn list(headers: &Headers, name: &str) -> Option<Vec<Value>> {
    serde_json::from_str(headers.get(&format!("{STAMP_PREFIX}{name}"))?).ok()
}

pub(crate) struct Symfony {
    pub json: Json,
    /// The PHP class of each message that has one, by its stored name.
    pub classes: Arc<HashMap<&'static str, String>>,
}

impl Symfony {
    /// The same JSON in ASCII, as PHP writes it. On MySQL's `utf8`, an emoji would be refused or read as `?`.
    pub fn ascii_json(json: &str) -> String {
        let mut ascii = String::with_capacity(json.len());
        for unit in json.encode_utf16() {
            match u8::try_from(unit).ok().filter(u8::is_ascii) {
                Some(byte) => ascii.push(byte.into()),
                None => _ = write!(ascii, "\\u{unit:04x}"),
            }
        }
        ascii
    }

    /// A class that no routing key or name spells may still name a message by its last segment.
    fn message_of(&self, class: &str) -> Option<&'static MessageType> {
        let by_name = |name: &str| self.json.types.get(name).copied();
        let by_last_segment = by_name(class.rsplit('\\').next()?);
        let fits = |kind: &&MessageType| self.classes.get(kind.stored.name).is_none_or(|own| own == class);
        by_name(class).or(by_last_segment.filter(fits))
    }

    pub fn to_wire(&self, Encoded { body, headers }: &mut Encoded) {
        let ours = StampCodec::take(headers, |name| SHARED.iter().any(|shared| shared.name == name));
        for Shared { name, read, write } in SHARED {
            // A stamp that came from PHP goes back as it was, with its trace or result.
            let (header, theirs) = (format!("{STAMP_PREFIX}{name}"), list(headers, name).unwrap_or_default());
            let original =
                |ours: &Value| theirs.iter().find(|theirs| read(theirs, headers).as_ref() == Some(ours)).cloned();
            let stamps = ours
                .iter()
                .filter(|(own, _)| own == name)
                .map(|(_, ours)| original(ours).unwrap_or_else(|| write(ours)));
            match Vec::from_iter(stamps) {
                stamps if stamps.is_empty() => _ = (!theirs.is_empty()).then(|| headers.remove(&header)),
                stamps => _ = headers.insert(header, Value::from(stamps).to_string()),
            }
        }
        if let Some(class) = headers.get(TYPE_HEADER).and_then(|name| self.classes.get(name.as_str())) {
            headers.insert(TYPE_HEADER.into(), class.clone());
        }
        if str::from_utf8(body).is_err() || body.contains(&0) {
            *body = BASE64_STANDARD.encode(&*body).into();
            headers.insert(BASE64.into(), "1".into());
        }
    }

    pub fn from_wire(Encoded { body, headers }: &mut Encoded) {
        if let Some(bytes) = headers.remove(BASE64).and_then(|_| BASE64_STANDARD.decode(&*body).ok()) {
            *body = bytes;
        }
        let mut ours = Vec::new();
        for header in headers.keys().filter_map(|header| header.strip_prefix(STAMP_PREFIX)) {
            let Some(Shared { name, read, .. }) = SHARED.iter().find(|shared| shared.name == header) else { continue };
            ours.extend(
                list(headers, name).iter().flatten().filter_map(|theirs| Some((*name, read(theirs, headers)?))),
            );
        }
        if !ours.is_empty() {
            StampCodec::add(headers, &ours);
        }
    }
}

impl Serializer for Symfony {
    fn encode(&self, envelope: &Envelope) -> Result<Encoded, BoxError> {
        if !self.classes.contains_key(envelope.message_name()) {
            let name = envelope.message_name();
            return Err(format!(
                r"a PHP worker would delete it, because it has no class; route it by one, as in `App\Message\{name}`"
            )
            .into());
        }
        let mut encoded = self.json.encode(envelope)?;
        encoded.body = match str::from_utf8(&encoded.body)? {
            "null" => b"{}".into(),
            json => Self::ascii_json(json).into(),
        };
        encoded.headers.insert("Content-Type".into(), "application/json".into());
        Ok(encoded)
    }

    fn decode(&self, encoded: &Encoded) -> Result<Envelope, BoxError> {
        let Some(class) = encoded.headers.get(TYPE_HEADER) else { return self.json.decode(encoded) };
        Ok(Json::read(self.message_of(class).ok_or_else(|| UnknownType(class.clone()))?, &encoded.body)?)
    }
}
