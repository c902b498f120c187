//! Connections to one broker.
//!
//! Publishing and consuming have one each: a broker that is short of memory stops reading from a
//! connection that publishes, acknowledgements included.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use futures_util::FutureExt;
use futures_util::future::maybe_done;
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::types::ShortString;
use lapin::uri::{AMQPAuthority, AMQPQueryString, AMQPScheme, AMQPUri, AMQPUserInfo};
use lapin::{Channel, Connection, ConnectionProperties, ErrorKind};
use tokio::sync::Mutex;

use super::settings::{Address, Tls};
use crate::transport::{BackendError, BackendResult, Inbox};

pub(super) struct Broker {
    address: Address,
    publishing: Mutex<Option<Arc<Connection>>>,
    consuming: Mutex<Option<Arc<Connection>>>,
    /// The node to try first. It moves on when one fails.
    node: AtomicUsize,
    pub inbox: parking_lot::Mutex<Weak<Inbox>>,
    replying: Mutex<Option<(Channel, usize)>>,
}

impl Broker {
    pub fn new(address: Address) -> Arc<Self> {
        let (publishing, consuming, node, inbox, replying) = Default::default();
        Arc::new(Self { address, publishing, consuming, node, inbox, replying })
    }

    /// A channel, and the most bytes that its frames can hold.
    pub async fn publishing_channel(&self) -> BackendResult<(Channel, usize)> {
        let connection = self.connection(&self.publishing, "publishing").await?;
        Ok((connection.create_channel().await.map_err(failure)?, connection.configuration().frame_max() as usize))
    }

    /// One shared channel, with no confirmations.
    pub async fn replying_channel(&self) -> BackendResult<(Channel, usize)> {
        let mut slot = self.replying.lock().await;
        match slot.clone().filter(|(channel, _)| channel.status().connected()) {
            Some(open) => Ok(open),
            None => Ok(slot.insert(self.publishing_channel().await?).clone()),
        }
    }

    /// Also for declarations, which must go on during an alarm.
    pub async fn consuming_channel(&self) -> BackendResult<Channel> {
        self.connection(&self.consuming, "consuming").await?.create_channel().await.map_err(failure)
    }

    async fn connection(&self, slot: &Mutex<Option<Arc<Connection>>>, purpose: &str) -> BackendResult<Arc<Connection>> {
        let mut slot = slot.lock().await;
        if let Some(open) = slot.as_ref().filter(|open| open.status().connected()) {
            return Ok(Arc::clone(open));
        }
        let mut connected = self.connect(purpose).await;
        for _ in 1..self.address.nodes.len() {
            if connected.is_err() {
                connected = self.connect(purpose).await;
            }
        }
        Ok(Arc::clone(slot.insert(Arc::new(connected?))))
    }

    async fn connect(&self, purpose: &str) -> BackendResult<Connection> {
        let Address { nodes, vhost, user, password, tls, heartbeat, frame_max, connect_timeout, connection_name } =
            &self.address;
        let node = self.node.load(Ordering::Relaxed);
        let (host, port) = nodes[node % nodes.len()].clone();
        let place = format!("{host}:{port}");
        let uri = AMQPUri {
            scheme: if tls.is_some() { AMQPScheme::AMQPS } else { AMQPScheme::AMQP },
            authority: AMQPAuthority {
                userinfo: AMQPUserInfo { username: user.clone(), password: password.clone() },
                host,
                port,
            },
            vhost: vhost.clone(),
            query: AMQPQueryString { heartbeat: Some(*heartbeat), frame_max: *frame_max, ..AMQPQueryString::default() },
        };
        let properties =
            ConnectionProperties::default().with_connection_name(format!("{connection_name} ({purpose})").into());
        let config = tls.as_ref().map(tls_config).transpose()?.unwrap_or_default();
        let runtime = lapin::runtime::default_runtime().map_err(failure)?;

        let connecting = Connection::connect_uri_with_config(uri, properties, config, runtime);
        let connected = tokio::time::timeout(*connect_timeout, connecting).await;
        let connected =
            connected.map_err(|_| BackendError::unavailable("no answer")).and_then(|answer| answer.map_err(failure));
        connected.map_err(|error| {
            self.node.store(node + 1, Ordering::Relaxed);
            error.in_context(&format!("cannot connect to {place}"))
        })
    }
}

fn tls_config(tls: &Tls) -> BackendResult<OwnedTLSConfig> {
    crate::backend::choose_tls_provider();
    let read = |path: &String| {
        std::fs::read_to_string(path).map_err(|why| BackendError::misconfigured(format!("cannot read {path}: {why}")))
    };
    let identity = tls
        .identity
        .as_ref()
        .map(|(cert, key)| Ok(OwnedIdentity::PKCS8 { pem: read(cert)?.into(), key: read(key)?.into() }));
    Ok(OwnedTLSConfig { identity: identity.transpose()?, cert_chain: tls.authority.as_ref().map(read).transpose()? })
}

pub(super) fn failure(error: lapin::Error) -> BackendError {
    match soft_error(&error) {
        Some(AMQPSoftError::ACCESSREFUSED) => BackendError::misconfigured(error),
        _ if error.to_string().contains("NOT_ALLOWED") => BackendError::misconfigured(error),
        _ => BackendError::unavailable(error),
    }
}

/// The broker's reason for closing a channel.
pub(super) fn soft_error(error: &lapin::Error) -> Option<&AMQPSoftError> {
    let ErrorKind::ProtocolError(answer) = error.kind() else { return None };
    if let AMQPErrorKind::Soft(reason) = answer.kind() { Some(reason) } else { None }
}

/// lapin's own conversion panics on a long name.
pub(super) fn short(text: &str) -> BackendResult<ShortString> {
    ShortString::try_new(text).map_err(|_| BackendError::refused("an AMQP name or routing key has at most 255 bytes"))
}

/// As `join_all`, for futures that end in the order of their start. Waiting for the last one first
/// has lapin's thread wake this one once, and not for each.
pub(super) async fn all_in_order<F: Future>(futures: impl Iterator<Item = F>) -> Vec<F::Output> {
    let mut all: Vec<_> = futures.map(|future| Box::pin(maybe_done(future))).collect();
    all.iter_mut().for_each(|future| _ = future.now_or_never());
    for future in all.iter_mut().rev() {
        future.await;
    }
    all.iter_mut().filter_map(|future| future.as_mut().take_output()).collect()
}
