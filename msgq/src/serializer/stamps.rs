//! The `msgq` header: `1 <uuid>`, and then, if there are stamps, a space and `[["<name>",<json>],..]`.

use std::borrow::Cow;
use std::fmt::{Display, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Headers, UnknownType};
use crate::message::{BoxError, Envelope, Message, MessageId, OpaqueStamp, StampSlot, StoredType, Undecoded, text};

const HEADER: &str = "msgq";
/// Keeps a header that could not be read, once a failure record takes its place.
const UNREADABLE_HEADER: &str = "msgq-unreadable";
const VERSION: u32 = 1;
const NO_ID: &str = "-";
/// Half of the one frame that AMQP allows for all headers.
const MAX_SIZE: usize = 64 * 1024;

struct Header<'a> {
    /// `None` for a message from PHP, whose stamps have been translated.
    id: Option<MessageId>,
    stamps: Vec<(Cow<'a, str>, &'a RawValue)>,
}

/// Reads and writes the id and stamps of stored messages.
pub(crate) struct StampCodec {
    types: FxHashMap<&'static str, &'static StoredType>,
}

/// A stored message's id and stamps, around [`Undecoded`].
pub(crate) struct Opened {
    pub envelope: Envelope,
    /// Whether the id came from the header.
    pub has_id: bool,
    /// Why the message must not be handled, if some of the header could not be read.
    pub fault: Option<BoxError>,
}

impl StampCodec {
    pub fn new(types: impl IntoIterator<Item = &'static StoredType>) -> Self {
        Self { types: types.into_iter().map(|kind| (kind.name, kind)).collect() }
    }

    /// Reads as much as it can. A message from another system has no header, and gets a new id.
    pub fn open(&self, headers: &Headers) -> Opened {
        let header = headers.get(HEADER).map(|header| parse(header));
        let id = header.iter().flatten().next().and_then(|header| header.id);
        let envelope =
            Envelope::with_id(id.unwrap_or_else(MessageId::generate), Undecoded::message_type(), Arc::new(Undecoded));
        let mut opened = Opened { envelope, has_id: id.is_some(), fault: None };
        match header {
            None => {}
            Some(Err(fault)) => opened.fault = Some(fault),
            Some(Ok(header)) => {
                for (name, json) in header.stamps {
                    let stamp = self.decode(&name, json).unwrap_or_else(|error| {
                        let why = text::json_error(&error);
                        opened.fault = Some(format!("its `{name}` stamp cannot be read: {why}").into());
                        None
                    });
                    let opaque = || StampSlot::new(OpaqueStamp { name: name.into(), json: json.to_owned() });
                    opened.envelope.stamps.push(stamp.unwrap_or_else(opaque));
                }
            }
        }
        opened
    }

    fn decode(&self, name: &str, json: &RawValue) -> serde_json::Result<Option<StampSlot>> {
        let known = self.types.get(name).and_then(|&kind| Some((kind, kind.json?)));
        let decode =
            || known.map(|(kind, codec)| (codec.decode)(json.get().as_bytes()).map(|value| StampSlot { kind, value }));
        // Parking reads stamps too, so a panic here would end every worker that met the message.
        catch_unwind(AssertUnwindSafe(decode)).map_err(|_| serde::de::Error::custom("it panicked"))?.transpose()
    }

    /// Writes the envelope's id and its stamps that are not local.
    pub fn write(envelope: &Envelope, headers: &mut Headers) -> Result<(), BoxError> {
        let mut stamps = Vec::new();
        for slot in &envelope.stamps {
            let json = match (slot.kind.json, slot.get::<OpaqueStamp>()) {
                (Some(codec), _) => RawValue::from_string((codec.encode)(&*slot.value)?)?,
                (None, Some(opaque)) => opaque.json.clone(),
                (None, None) => continue,
            };
            stamps.push((slot.name(), json));
        }
        let json = format(Some(envelope.id), &stamps)?;
        if json.len() > MAX_SIZE {
            return Err(format!("its stamps take {} bytes, and the limit is {MAX_SIZE}", json.len()).into());
        }
        if let Some(unreadable) = headers.insert(HEADER.into(), json).filter(|old| parse(old).is_err()) {
            headers.insert(UNREADABLE_HEADER.into(), unreadable);
        }
        Ok(())
    }

    /// The id in a stored message's header, as text.
    #[cfg(feature = "amqp")]
    pub fn id(headers: &Headers) -> Option<&str> {
        headers.get(HEADER)?.split(' ').nth(1).filter(|id| *id != NO_ID)
    }

    /// The stamps in a stored message's header, as they are written there.
    pub fn stamps_json(headers: &Headers) -> &str {
        headers.get(HEADER).and_then(|header| header.splitn(3, ' ').nth(2)).unwrap_or("[]")
    }

    /// Removes the stamps whose names are `wanted` from the header, and returns them.
    pub(super) fn take(headers: &mut Headers, wanted: impl Fn(&str) -> bool) -> Vec<(String, Value)> {
        let Some(Ok(Header { id, stamps })) = headers.get(HEADER).map(|header| parse(header)) else {
            return Vec::new();
        };
        let (taken, kept): (Vec<_>, Vec<_>) = stamps.into_iter().partition(|(name, _)| wanted(name));
        let taken = taken
            .into_iter()
            .filter_map(|(name, json)| Some((name.into(), serde_json::from_str(json.get()).ok()?)))
            .collect();
        headers.extend(format(id, &kept).ok().map(|header| (HEADER.into(), header)));
        taken
    }

    /// Appends stamps to the header.
    pub(super) fn add(headers: &mut Headers, more: &[(&str, Value)]) {
        let none = || Ok(Header { id: None, stamps: Vec::new() });
        let Ok(Header { id, stamps }) = headers.get(HEADER).map_or_else(none, |header| parse(header)) else { return };
        let more: Vec<_> = more
            .iter()
            .filter_map(|(name, stamp)| Some((*name, serde_json::value::to_raw_value(stamp).ok()?)))
            .collect();
        let all: Vec<_> = stamps
            .iter()
            .map(|(name, json)| (&**name, *json))
            .chain(more.iter().map(|(name, json)| (*name, &**json)))
            .collect();
        headers.extend(format(id, &all).ok().map(|header| (HEADER.into(), header)));
    }

    /// Puts back a header that [`Self::write`] set aside, for a worker that may read it now.
    pub fn restore(headers: &mut Headers) {
        if let Some(original) = headers.remove(UNREADABLE_HEADER) {
            headers.insert(HEADER.into(), original);
        }
    }

    /// Refuses stamps that leave no room for the record of retries and errors.
    pub fn check_room(headers: &Headers) -> Result<(), BoxError> {
        const LIMIT: usize = MAX_SIZE / 2;
        match headers.get(HEADER).map_or(0, String::len) {
            size if size > LIMIT => Err(format!("its stamps take {size} bytes, and the limit is {LIMIT}").into()),
            _ => Ok(()),
        }
    }
}

fn format(id: Option<MessageId>, stamps: &[impl serde::Serialize]) -> serde_json::Result<String> {
    let (id, mut header): (&dyn Display, _) = (id.as_ref().map_or(&NO_ID, |id| id), String::with_capacity(40));
    _ = write!(header, "{VERSION} {id}");
    Ok(if stamps.is_empty() { header } else { header + " " + &serde_json::to_string(stamps)? })
}

fn parse(header: &str) -> Result<Header<'_>, BoxError> {
    let mut parts = header.splitn(3, ' ');
    let version = parts.next().and_then(|version| version.parse::<u32>().ok());
    // A newer release may be running beside this one.
    if let Some(newer) = version.filter(|version| *version > VERSION) {
        return Err(UnknownType(format!("format {newer}")).into());
    }
    let id = version.and(parts.next()).and_then(|id| if id == NO_ID { Some(None) } else { id.parse().ok().map(Some) });
    let stamps = parts.next().map_or(Some(Vec::new()), |json| serde_json::from_str(json).ok());
    let (id, stamps) = id.zip(stamps).ok_or_else(|| format!("its `{HEADER}` header cannot be read"))?;
    Ok(Header { id, stamps })
}
