//! What becomes of a claimed message, and what must be stored before it is settled.

use std::sync::Arc;
use std::time::Duration;

use super::Source;
use crate::flow::unique::Key;
use crate::message::{Due, Result};
use crate::transport::{Action, Delivery, Endpoint, Order, Outgoing, Replacement};

pub(crate) enum Fate {
    Ack,
    Release,
    Move(Arc<Endpoint>, Outgoing),
    /// It is a request, and this takes its place.
    Answer(Replacement),
    /// Its unique key is updated first.
    Keyed(Box<Keyed>),
}

pub(crate) struct Keyed {
    key: Key,
    /// How long until the message is due again. `None` frees the key.
    again_in: Option<Duration>,
    then: Fate,
}

/// A write elsewhere that must come before a settlement.
pub(crate) enum Prior {
    Send(Arc<Endpoint>, Outgoing),
    Key(Box<Keyed>),
}

impl Fate {
    /// Returns a message to the transport that it came from.
    pub(super) fn put_back(source: &Source, delivery: Delivery, due: Due) -> Self {
        Self::Move(Arc::clone(&source.endpoint), delivery.into_outgoing(due))
    }

    /// Does what must come first, and returns the action that is left for `source`.
    pub async fn carry_out(mut self, source: &Endpoint) -> Result<Action> {
        loop {
            match self.into_action(source) {
                Ok(action) => return Ok(action),
                Err(prior) => self = prior.write().await.map(|()| prior.then())?,
            }
        }
    }

    /// The action that carries out this fate in one commit on `source`, or else what must come first.
    pub fn into_action(self, source: &Endpoint) -> Result<Action, Prior> {
        match self {
            Self::Ack => Ok(Action::Ack),
            Self::Release => Ok(Action::Release),
            Self::Answer(reply) => Ok(Action::Replace(vec![reply])),
            Self::Move(target, message) => {
                source.replace_with(&target, message).map_err(|message| Prior::Send(target, message))
            }
            Self::Keyed(keyed) => Err(Prior::Key(keyed)),
        }
    }

    pub fn is_done(&self) -> bool {
        match self {
            Self::Keyed(keyed) => keyed.then.is_done(),
            other => matches!(other, Self::Ack | Self::Answer(_)),
        }
    }

    pub(super) fn after(self, key: Option<Key>, again_in: Option<Duration>) -> Self {
        let Some(key) = key else { return self };
        Self::Keyed(Box::new(Keyed { key, again_in, then: self }))
    }
}

impl Prior {
    pub async fn write(&self) -> Result<()> {
        match self {
            Self::Send(target, message) => target.send(message.clone(), Order::Kept).await,
            Self::Key(keyed) => match keyed.again_in {
                Some(delay) => keyed.key.keep(delay).await,
                None => keyed.key.free().await,
            },
        }
    }

    /// What is left to do once it is written.
    pub fn then(self) -> Fate {
        match self {
            Self::Send(..) => Fate::Ack,
            Self::Key(keyed) => keyed.then,
        }
    }
}
