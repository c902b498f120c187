//! Held messages that a commit cannot store in their own transports.
//!
//! A redelivery of the message that they follow runs no handler. So the commit keeps a copy of them
//! beside its id, and the redelivery dispatches that.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Bus, Core};
use crate::message::stamp::{DeduplicateStamp, TransportNamesStamp};
use crate::message::{BoxError, Envelope, MessageType};
use crate::serializer::{Headers, Json, StampCodec};

#[derive(Serialize, Deserialize)]
struct FollowUp {
    bus: String,
    r#type: String,
    json: String,
    headers: Headers,
    via: Option<Vec<String>>,
    unique: Option<String>,
}

/// `None` if there is nothing to keep. A `local` message cannot be kept.
pub(super) fn write(held: &[(Bus, Envelope)]) -> Result<Option<String>, BoxError> {
    let mut kept = Vec::new();
    for ((bus, envelope), codec) in held.iter().filter_map(|held| Some((held, held.1.kind.stored.json?))) {
        let mut headers = Headers::new();
        StampCodec::write(envelope, &mut headers)?;
        kept.push(FollowUp {
            bus: bus.name().into(),
            r#type: envelope.message_name().into(),
            json: (codec.encode)(envelope.any_message())?,
            headers,
            via: envelope.last::<TransportNamesStamp>().map(|stamp| stamp.transport_names.clone()),
            unique: envelope.last::<DeduplicateStamp>().map(|stamp| stamp.key.clone()),
        });
    }
    Ok((!kept.is_empty()).then(|| crate::store::encode(kept)).transpose()?)
}

pub(super) fn read(core: &Arc<Core>, text: &str) -> Result<Vec<(Bus, Envelope)>, BoxError> {
    let read = |FollowUp { bus, r#type, json, headers, via, unique }| {
        let Envelope { kind, message, .. } = Json::read(MessageType::find(&core.messages, &r#type)?, json.as_bytes())?;
        let mut envelope = Envelope { kind, message, ..core.stamps.open(&headers).envelope };
        via.into_iter().for_each(|transport_names| envelope.add(TransportNamesStamp { transport_names }));
        unique.into_iter().for_each(|key| envelope.add(DeduplicateStamp { key }));
        Ok((Bus::find(core, &bus)?, envelope))
    };
    crate::store::decode::<Vec<FollowUp>>(text)?.into_iter().map(read).collect()
}
