//! Listing parked messages, a page at a time.

use std::collections::HashSet;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::ControlFlow;
use std::sync::Arc;

use jiff::Timestamp;

use crate::message::stamp::{ErrorDetailsStamp, SentToFailureTransportStamp};
use crate::message::{BackendError, Error, Message, MessageId, Result};
use crate::messenger::Messenger;
use crate::serializer::{Json, StampCodec, TYPE_HEADER};
use crate::transport::{Browser, Delivery, Io};
use crate::worker::{Record, Source};

/// A message in a failure transport. `Debug` leaves out its body.
#[derive(Clone)]
#[non_exhaustive]
pub struct FailedMessage {
    /// The id that it has had since its dispatch.
    pub id: MessageId,
    /// The stored name of its type, if that is known.
    pub message_name: Option<String>,
    /// The transport where it first failed.
    pub transport: Option<String>,
    /// When it was parked.
    pub failed_at: Option<Timestamp>,
    /// How often it was tried.
    pub attempts: u32,
    /// The last error, with its causes.
    pub error: String,
    /// Its bytes, as they were dispatched.
    pub body: Vec<u8>,
    /// The stored form of its stamps, a JSON array of pairs of name and value.
    pub stamps: String,
}

impl FailedMessage {
    /// Tells apart the copies of a message that went to several queues, which share its id.
    pub(crate) fn row(&self) -> u64 {
        stable_hash((self.id, self.failed_at, &self.transport))
    }

    /// The message, if it is an `M` in JSON.
    pub fn message<M: Message>(&self) -> Option<M> {
        M::message_type().names().find(|name| Some(*name) == self.message_name.as_deref())?;
        Arc::into_inner(Json::read(M::message_type(), &self.body).ok()?.message.downcast().ok()?)
    }
}

/// The same in every process of one program.
fn stable_hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl fmt::Debug for FailedMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("FailedMessage");
        fields
            .field("id", &self.id)
            .field("type", &self.message_name)
            .field("error", &self.error)
            .finish_non_exhaustive()
    }
}

/// Chooses among failed messages. The default takes all.
#[derive(Clone, Default)]
pub(crate) struct Filter {
    /// If there are any, only these.
    pub ids: HashSet<MessageId>,
    /// Only these, by [`FailedMessage::row`].
    pub rows: Option<HashSet<u64>>,
    /// A type's name, or a PHP class that ends in it.
    pub message_name: Option<String>,
    /// Part of the error's text, in any case.
    pub error: Option<String>,
    pub failed_after: Option<Timestamp>,
    pub failed_before: Option<Timestamp>,
}

impl Filter {
    pub fn takes(&self, failed: &FailedMessage) -> bool {
        let is_type = |wanted: &String| {
            failed.message_name.as_deref().is_some_and(|name| {
                name == wanted
                    || ((name.contains('\\') != wanted.contains('\\'))
                        && name.rsplit('\\').next() == wanted.rsplit('\\').next())
            })
        };
        (self.ids.is_empty() || self.ids.contains(&failed.id))
            && self.rows.as_ref().is_none_or(|rows| rows.contains(&failed.row()))
            && self.message_name.as_ref().is_none_or(is_type)
            && self.error.as_ref().is_none_or(|part| failed.error.to_lowercase().contains(&part.to_lowercase()))
            && self.failed_after.is_none_or(|after| failed.failed_at.is_some_and(|time| time >= after))
            && self.failed_before.is_none_or(|before| failed.failed_at.is_some_and(|time| time <= before))
    }
}

/// The failed messages that a filter takes, in one failure transport or in all.
pub(crate) struct Failures {
    pub(super) messenger: Messenger,
    pub(super) sources: Vec<Arc<Source>>,
    pub filter: Filter,
}

impl Failures {
    pub fn new(messenger: &Messenger, transport: Option<&str>, filter: Filter) -> Result<Self> {
        let mut sources: Vec<_> = match transport {
            Some(name) => vec![Arc::clone(messenger.0.source(name)?)],
            None => messenger.0.engine.sources.iter().filter(|source| source.holds_failures).cloned().collect(),
        };
        if let Some(source) = sources.iter().find(|source| !source.holds_failures) {
            return Err(Error::Usage(format!("`{}` is not a failure transport", source.name())));
        }
        // Two names for one queue would show each message twice.
        let mut seen: Vec<Arc<Source>> = Vec::new();
        sources.retain(|source| {
            let is_new = !seen.iter().any(|other| other.endpoint.transport.is_same_queue(&*source.endpoint.transport));
            seen.push(Arc::clone(source));
            is_new
        });
        Ok(Self { messenger: messenger.clone(), sources, filter })
    }

    pub fn by_transport(self) -> impl Iterator<Item = Self> {
        let Self { messenger, sources, filter } = self;
        sources.into_iter().map(move |source| Self {
            messenger: messenger.clone(),
            sources: vec![source],
            filter: filter.clone(),
        })
    }

    /// Shows each to `visit`, oldest first within each transport, until it breaks.
    pub async fn each<T: Send + 'static>(
        self,
        mut state: T,
        visit: impl Fn(&mut T, FailedMessage) -> ControlFlow<()> + Send + 'static,
    ) -> Result<T> {
        let io = self.messenger.0.engine.io.clone();
        let walk = async move {
            for source in &self.sources {
                let mut browser = browse(source)?;
                while let Some(page) = self.next_page(source, &mut *browser).await? {
                    for (failed, record) in page {
                        if visit(&mut state, FailedMessage { body: record.delivery.encoded.body, ..failed }).is_break()
                        {
                            _ = Io::in_time(browser.close()).await;
                            return Ok(state);
                        }
                    }
                }
                _ = Io::in_time(browser.close()).await;
            }
            Ok(state)
        };
        io.run(walk).await.map_err(Error::other)?
    }

    /// The first `max` of them.
    pub async fn list(self, max: usize) -> Result<Vec<FailedMessage>> {
        let gather = move |list: &mut Vec<_>, failed| {
            list.extend((list.len() < max).then_some(failed));
            if list.len() < max { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        self.each(Vec::new(), gather).await
    }

    /// What the filter takes from the next page, with each body still in its record.
    pub(super) async fn next_page(
        &self,
        source: &Source,
        browser: &mut dyn Browser,
    ) -> Result<Option<Vec<(FailedMessage, Record<'_>)>>> {
        let mut page =
            Io::in_time(browser.next_page()).await.flatten().map_err(|error| source.endpoint.error(error))?;
        source.endpoint.inbound(&mut page);
        let is_end = page.is_empty();
        let taken =
            page.into_iter().map(|delivery| self.read(delivery)).filter(|(failed, _)| self.filter.takes(failed));
        Ok((!is_end).then(|| taken.collect()))
    }

    fn read(&self, delivery: Delivery) -> (FailedMessage, Record<'_>) {
        let engine = &self.messenger.0.engine;
        let opened = engine.core.stamps.open(&delivery.encoded.headers);
        let parked = opened.envelope.last::<SentToFailureTransportStamp>();
        let message_name =
            parked.and_then(|stamp| stamp.message_name.as_ref()).or(delivery.encoded.headers.get(TYPE_HEADER));
        let mut failed = FailedMessage {
            id: opened.envelope.id(),
            message_name: message_name.cloned(),
            transport: parked.map(|stamp| stamp.original_transport.clone()),
            failed_at: parked.map(|stamp| stamp.failed_at),
            attempts: parked.map_or(0, |stamp| stamp.attempts),
            error: opened.envelope.last::<ErrorDetailsStamp>().map(|stamp| stamp.message.clone()).unwrap_or_default(),
            body: Vec::new(),
            stamps: StampCodec::stamps_json(&delivery.encoded.headers).into(),
        };
        if !opened.has_id {
            // A place in a queue may soon be another message's. A replay gives it an id of its own.
            failed.id = MessageId::from_hash(stable_hash((
                &delivery.encoded.body,
                &failed.message_name,
                failed.failed_at,
                &failed.error,
            )));
        }
        (failed, Record { engine, delivery, envelope: opened.envelope })
    }
}

pub(super) fn browse(source: &Source) -> Result<Box<dyn Browser>> {
    let cannot =
        || source.endpoint.error(BackendError::misconfigured("it cannot list its messages; consume it instead"));
    source.endpoint.transport.browse().ok_or_else(cannot)
}
