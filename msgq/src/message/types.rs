//! What msgq knows about a message or stamp type once its Rust type is erased.

use std::any::{Any, TypeId};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::HandlerError;

pub(crate) type Shared = Arc<dyn Any + Send + Sync>;

/// Something that a bus can dispatch. Derive it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a message",
    note = "add `#[derive(Message)]` to the type; a handler takes its message as the first argument"
)]
pub trait Message: Any + Send + Sync {
    /// What [`Bus::ask`](crate::Bus::ask) returns. Set it with `#[message(reply = T)]`.
    type Reply: Send + Sync + 'static;

    #[doc(hidden)]
    fn message_type() -> &'static MessageType;
}

/// A fact about a message that travels in its [`Envelope`](crate::Envelope). Derive it.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a stamp", note = "add `#[derive(Stamp)]` to the type")]
pub trait Stamp: Any + Send + Sync {
    #[doc(hidden)]
    fn stamp_type() -> &'static StoredType;
}

/// Stands in an envelope for a stored message that has not been, or cannot be, decoded.
#[derive(Debug, msgq_macros::Message)]
#[message(name = "msgq.undecoded", local)]
pub struct Undecoded;

#[doc(hidden)]
pub struct StoredType {
    pub name: &'static str,
    pub path: &'static str,
    pub location: &'static str,
    pub id: TypeId,
    /// `None` for a local type.
    pub json: Option<JsonCodec>,
}

#[doc(hidden)]
pub struct MessageType {
    pub stored: StoredType,
    pub aliases: &'static [&'static str],
    pub groups: &'static [&'static str],
    pub transports: &'static [&'static str],
    pub validate: Option<Validator>,
    pub reply: fn() -> ReplyType,
    /// With no function, the key is the whole message.
    pub unique: Option<Option<KeyFn>>,
    /// The limiter's name, and the key.
    pub rate_limiter: Option<(&'static str, Option<KeyFn>)>,
    /// The limit, the name under which types share it, and the key.
    pub concurrency: Option<(u32, Option<&'static str>, Option<KeyFn>)>,
}

type KeyFn = fn(&dyn Any) -> String;

#[doc(hidden)]
pub struct ReplyType {
    pub(crate) id: TypeId,
    pub(crate) name: &'static str,
    /// `None` if it has no serde, and so cannot leave its process.
    pub(crate) json: Option<JsonCodec>,
}

/// `(&Probe::<T>(PhantomData)).reply_type()` finds [`StorableReply`] if `T` has serde, and [`OtherReply`] if not.
#[doc(hidden)]
pub struct Probe<T>(pub std::marker::PhantomData<T>);

#[doc(hidden)]
pub trait StorableReply {
    fn reply_type(&self) -> ReplyType;
}

#[doc(hidden)]
pub trait OtherReply {
    fn reply_type(&self) -> ReplyType;
}

impl<T: Storable> StorableReply for Probe<T> {
    fn reply_type(&self) -> ReplyType {
        ReplyType { json: Some(JsonCodec::of::<T>()), ..OtherReply::reply_type(&self) }
    }
}

impl<T: Any> OtherReply for &Probe<T> {
    fn reply_type(&self) -> ReplyType {
        ReplyType { id: TypeId::of::<T>(), name: std::any::type_name::<T>(), json: None }
    }
}

type Validator = fn(&dyn Any) -> Result<(), HandlerError>;

impl MessageType {
    pub(crate) fn has_limits(&self) -> bool {
        self.rate_limiter.is_some() || self.concurrency.is_some()
    }

    /// The stored name, then the aliases.
    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> + Clone + use<> {
        std::iter::once(self.stored.name).chain(self.aliases.iter().copied())
    }

    /// The one of `known` that a person means by a name, an alias, a Rust path or a PHP class.
    pub(crate) fn find(known: &[&'static Self], name: &str) -> Result<&'static Self, String> {
        let named = |wanted: &str| {
            known.iter().find(|kind| kind.stored.path == wanted || kind.names().any(|name| name == wanted))
        };
        let found = named(name).or_else(|| named(name.rsplit_once('\\')?.1));
        found.copied().ok_or_else(|| super::text::unknown("message", name, known.iter().map(|kind| kind.stored.name)))
    }

    /// msgq's own messages take no part in routing.
    pub(crate) fn is_built_in(&self) -> bool {
        self.stored.name.starts_with("msgq.")
    }
}

#[doc(hidden)]
pub fn validate<M: Any, E: Into<HandlerError>>(
    message: &dyn Any,
    check: fn(&M) -> Result<(), E>,
) -> Result<(), HandlerError> {
    message.downcast_ref().map_or(Ok(()), check).map_err(Into::into)
}

#[doc(hidden)]
pub fn key<'a, M: Any, K: std::fmt::Display>(message: &'a dyn Any, key: impl FnOnce(&'a M) -> K) -> String {
    message.downcast_ref().map(|message| key(message).to_string()).unwrap_or_default()
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be stored",
    note = "derive serde's `Serialize` and `Deserialize`, or mark the type `local`"
)]
pub trait Storable: Serialize + DeserializeOwned + Any + Send + Sync {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + Any + Send + Sync> Storable for T {}

#[derive(Clone, Copy)]
#[doc(hidden)]
pub struct JsonCodec {
    pub(crate) encode: fn(&dyn Any) -> serde_json::Result<String>,
    pub(crate) decode: fn(&[u8]) -> serde_json::Result<Shared>,
}

#[doc(hidden)]
impl JsonCodec {
    pub const fn of<T: Storable>() -> Self {
        Self {
            encode: |value| serde_json::to_string(&value.downcast_ref::<T>()),
            decode: |json| Ok(Arc::new(serde_json::from_slice::<T>(json)?)),
        }
    }
}
