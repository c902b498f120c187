//! Unique keys: reserve one briefly, send, then confirm. A worker frees it before it settles the message.
//!
//! In that order a crash can let a duplicate through, but cannot leave a key with no message behind it.

use std::pin::Pin;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::message::{Error, MessageId, Result};
use crate::serializer::{Headers, headers};
use crate::store::{Edit, SharedStore};
use crate::transport::{AnyConnection, Backoff};

/// How long a process that dies while sending holds up other dispatches of the key.
const RESERVATION: Duration = Duration::from_secs(5);
/// How long past its due time a message keeps its key. This frees the key of one that was deleted by hand.
pub(crate) const LIFETIME: Duration = Duration::from_hours(24);

/// One message's hold on a key.
#[derive(Clone)]
pub(crate) struct Key {
    store: SharedStore,
    digest: String,
    owner: MessageId,
}

#[derive(Serialize, Deserialize)]
struct State {
    owner: MessageId,
    is_sent: bool,
}

impl Key {
    /// Marks a message as the owner of the key with this digest.
    pub fn attach(store: &SharedStore, digest: String, owner: MessageId, headers: &mut Headers) -> Self {
        headers.insert(headers::UNIQUE.into(), digest.clone());
        Self { store: store.clone(), digest, owner }
    }

    /// The key of a stored message.
    pub fn of(store: Option<&SharedStore>, owner: MessageId, headers: &Headers) -> Option<Self> {
        let digest = headers.get(headers::UNIQUE).filter(|digest| digest.len() <= 64)?;
        let is_digest = digest.bytes().all(|byte| byte.is_ascii_graphic());
        Some(Self { store: store.filter(|_| is_digest)?.clone(), digest: digest.clone(), owner })
    }

    fn entry(&self) -> String {
        format!("unique/{}", self.digest)
    }

    /// Runs `send`, unless a stored message has the key. Tells whether it did. With the key comes the message's delay.
    pub async fn send(key: Option<(Self, Duration)>, send: Pin<&mut impl Future<Output = Result<()>>>) -> Result<bool> {
        match key {
            Some((key, delay)) => Box::pin(key.send_if_free(delay, send)).await,
            None => send.await.map(|()| true),
        }
    }

    async fn send_if_free(&self, delay: Duration, send: impl Future<Output = Result<()>>) -> Result<bool> {
        if !self.reserve().await? {
            return Ok(false);
        }
        let sent = send.await;
        let updated = if sent.is_ok() { self.keep(delay).await } else { self.free().await };
        if let Err(error) = updated {
            tracing::warn!(%error, "cannot update a unique key, so a duplicate may get through");
        }
        sent.map(|()| true)
    }

    async fn reserve(&self) -> Result<bool> {
        let (owner, mut backoff) = (self.owner, Backoff::default());
        let reserve = move |_, state: Option<State>| match state {
            None => (Edit::Put(State { owner, is_sent: false }, RESERVATION), Some(true)),
            // A send that is under way may yet fail, so it makes nothing a duplicate.
            Some(state) => (Edit::Keep, state.is_sent.then_some(false)),
        };
        loop {
            match self.store.update(&self.entry(), reserve).await? {
                Some(is_reserved) => return Ok(is_reserved),
                None => tokio::time::sleep(backoff.next() / 16).await,
            }
        }
    }

    /// Takes the key in the transaction that will store the message. Tells whether it was free.
    ///
    /// A send that is under way may be waiting for this very transaction. If it does not end soon, both go through.
    pub async fn take_in(&self, connection: &mut AnyConnection, delay: Duration) -> Result<bool> {
        let (entry, start) = (self.entry(), Instant::now());
        let is_sent = async || Ok::<_, Error>(self.store.get::<State>(&entry).await?.map(|state| state.is_sent));
        while is_sent().await? == Some(false) && start.elapsed() < RESERVATION / 20 {
            tokio::time::sleep(RESERVATION / 500).await;
        }
        // An entry that only this transaction sees is its own, and so is told from one just freed by a second try.
        for _ in 0..2 {
            if self
                .store
                .add_in(connection, entry.clone(), State { owner: self.owner, is_sent: true }, LIFETIME + delay)
                .await?
            {
                return Ok(true);
            }
            if let Some(is_sent) = is_sent().await? {
                return Ok(!is_sent);
            }
        }
        Ok(false)
    }

    /// Whether a stored message has the key now.
    pub async fn is_taken(&self) -> Result<bool> {
        Ok(self.store.get::<State>(&self.entry()).await?.is_some_and(|state| state.is_sent))
    }

    /// Keeps the key for a message that is due after `delay`.
    pub async fn keep(&self, delay: Duration) -> Result<()> {
        self.edit_own(move |owner| Edit::Put(State { owner, is_sent: true }, LIFETIME + delay)).await
    }

    pub async fn free(&self) -> Result<()> {
        self.edit_own(|_| Edit::Remove).await
    }

    async fn edit_own(&self, edit: impl Fn(MessageId) -> Edit<State> + Send + 'static) -> Result<()> {
        let owner = self.owner;
        let edit_own = move |_, state: Option<State>| {
            (if state.is_some_and(|state| state.owner == owner) { edit(owner) } else { Edit::Keep }, ())
        };
        self.store.update(&self.entry(), edit_own).await
    }
}
