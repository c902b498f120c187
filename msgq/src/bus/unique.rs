//! Which unique key a dispatch has, if any.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Core;
use crate::flow::unique::Key;
use crate::message::stamp::{DeduplicateStamp, DuplicateStamp};
use crate::message::{Envelope, Error, Result};
use crate::serializer::Headers;
use crate::store::{NO_STORE, digest};
use crate::transport::Endpoint;

pub(super) fn is_unique(envelope: &Envelope) -> bool {
    envelope.kind.unique.is_some() || envelope.last::<DeduplicateStamp>().is_some()
}

/// Writes the key into `headers`. With `is_one_of_several` transports, each copy has a key of its own.
pub(crate) fn attach(
    core: &Core,
    endpoint: &Endpoint,
    envelope: &Envelope,
    is_one_of_several: bool,
    headers: &mut Headers,
) -> Result<Option<Key>> {
    if !is_unique(envelope) {
        return Ok(None);
    }
    let (name, copy) = (envelope.message_name(), if is_one_of_several { &*endpoint.name } else { "" });
    let refuse = |why| Error::Usage(format!("cannot send `{name}` to `{}`: a unique message {why}", endpoint.name));
    if endpoint.is_shared() {
        return Err(refuse("needs a transport in msgq's own format, since a PHP worker would not free its key"));
    }
    let store = core.stores.for_keys(endpoint).ok_or_else(|| refuse(NO_STORE))?;
    let digest = match (envelope.last::<DeduplicateStamp>(), envelope.kind.unique.flatten()) {
        (Some(stamp), _) => digest(&[copy, "", &stamp.key]),
        (None, Some(key)) => digest(&[copy, name, &key(envelope.any_message())]),
        (None, None) => digest(&[copy, name, &content(envelope).ok_or_else(|| refuse("needs a key, or a JSON form"))?]),
    };
    Ok(Some(Key::attach(store, digest, envelope.id(), headers)))
}

/// Its JSON, whatever the order of its maps.
fn content(envelope: &Envelope) -> Option<String> {
    let json = (envelope.kind.stored.json?.encode)(envelope.any_message()).ok()?;
    serde_json::to_string(&Sorted::of(serde_json::from_str(&json).ok()?).ok()?).ok()
}

/// Numbers keep their text. A `Value` would round the large ones, and so give two messages one key.
#[derive(Serialize)]
#[serde(untagged)]
enum Sorted<'a> {
    Map(BTreeMap<String, Self>),
    List(Vec<Self>),
    Scalar(&'a RawValue),
}

impl<'a> Sorted<'a> {
    fn of(json: &'a RawValue) -> serde_json::Result<Self> {
        match json.get().as_bytes() {
            [b'{', ..] => {
                let entries = BTreeMap::<String, _>::deserialize(json)?.into_iter();
                entries.map(|(key, value)| Ok((key, Self::of(value)?))).collect::<Result<_, _>>().map(Self::Map)
            }
            [b'[', ..] => Vec::deserialize(json)?.into_iter().map(Self::of).collect::<Result<_, _>>().map(Self::List),
            _ => Ok(Self::Scalar(json)),
        }
    }
}

pub(super) fn mark_duplicate(envelope: &mut Envelope, endpoint: &Endpoint) {
    envelope.retain::<crate::message::stamp::SentStamp>(|sent| sent.transport_name != endpoint.name);
    envelope.add(DuplicateStamp { transport_name: Arc::clone(&endpoint.name) });
}
