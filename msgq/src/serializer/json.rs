//! The default serializer: the message as plain JSON, and its name in the `type` header.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Encoded, Headers, Serializer, UnknownType};
use crate::message::{BoxError, Envelope, MessageType, text};

pub(crate) const TYPE_HEADER: &str = "type";

/// Message types by stored name and alias.
pub(crate) type MessageTypes = Arc<FxHashMap<&'static str, &'static MessageType>>;

pub(crate) struct Json {
    pub types: MessageTypes,
    /// The type of a message that has no `type` header.
    pub default_type: Option<&'static MessageType>,
}

impl Json {
    /// Reads `json` as a message of the given type.
    pub fn read(kind: &'static MessageType, json: &[u8]) -> Result<Envelope, String> {
        let name = kind.stored.name;
        let codec = kind.stored.json.ok_or_else(|| format!("`{name}` is local, so it has no JSON form"))?;
        // serde writes a unit struct as `null`; people and PHP write `{}` and `[]`.
        let message = (codec.decode)(json).or_else(|error| match json.trim_ascii() {
            b"{}" | b"[]" => (codec.decode)(b"null").map_err(|_| error),
            _ => Err(error),
        });
        let message = message.map_err(|error| format!("not a valid `{name}`: {}", text::json_error(&error)))?;
        Ok(Envelope::erased(kind, message))
    }
}

impl Serializer for Json {
    fn encode(&self, envelope: &Envelope) -> Result<Encoded, BoxError> {
        let codec = envelope.kind.stored.json.ok_or("it is marked `local`")?;
        let body = (codec.encode)(envelope.any_message())?.into_bytes();
        let mut headers = Headers::new();
        headers.insert(TYPE_HEADER.into(), envelope.message_name().into());
        Ok(Encoded { body, headers })
    }

    fn decode(&self, encoded: &Encoded) -> Result<Envelope, BoxError> {
        let kind = match encoded.headers.get(TYPE_HEADER) {
            Some(name) => *self.types.get(name.as_str()).ok_or_else(|| UnknownType(name.clone()))?,
            None if [&b"O:36:"[..], b"TzozNjpc"].iter().any(|start| encoded.body.starts_with(start)) => {
                return Err("it is in PHP's native format; give the PHP side's transport `serializer: messenger.transport.symfony_serializer`".into());
            }
            None => self.default_type.ok_or("it has no `type` header, and the transport no `message_type`")?,
        };
        Ok(Self::read(kind, &encoded.body)?)
    }
}
