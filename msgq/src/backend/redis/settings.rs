//! Symfony's DSN and options: `redis[s]://user:password@host:port/<stream>/<group>/<consumer>`.

use std::time::Duration;

use serde_json::Value;

use super::has_hash_tag;
use crate::transport::{InvalidSetting, TransportSettings};

/// How to reach a server. It has the password, and so no `Debug`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Address {
    /// Each as `host:port`, or one socket's path.
    pub nodes: Vec<String>,
    pub is_secure: bool,
    pub user: Option<String>,
    pub password: Option<String>,
    pub database: i64,
    pub mode: Mode,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Mode {
    Single,
    Cluster,
    /// The nodes are sentinels, which know this master.
    Sentinel(String),
}

#[derive(Clone)]
pub(super) struct QueueOptions {
    pub group: String,
    pub lease: Duration,
    pub auto_setup: bool,
    pub delete_after_ack: bool,
    /// It is in Symfony's format.
    pub is_shared: bool,
}

pub(super) fn take(settings: &mut TransportSettings) -> Result<(Address, String, QueueOptions), InvalidSetting> {
    let location = settings.dsn.location().to_owned();
    let (hosts, path) =
        if location.starts_with('/') { (&*location, "") } else { location.split_once('/').unwrap_or((&location, "")) };
    let (address, mut path) =
        (address(settings, hosts)?, path.split('/').filter(|part| !part.is_empty()).map(crate::transport::decoded));
    let (stream, group) = (settings.take_text("stream")?, settings.take_text("group")?);
    let stream = path.next().or(stream).unwrap_or_else(|| "messages".into());
    // Each worker makes a consumer of its own. The rest tune PHP's client.
    for option in [
        "consumer",
        "claim_interval",
        "lazy",
        "serializer",
        "timeout",
        "read_timeout",
        "retry_interval",
        "persistent_id",
        "delete_after_reject",
    ] {
        settings.take(option);
    }
    settings.take_with("stream_max_entries", |count| match count.trim() {
        "0" => Ok(()),
        _ => {
            Err("trimming would drop messages that nobody has handled; remove it, since acknowledged ones are deleted"
                .into())
        }
    })?;
    if settings.speaks_symfony && address.mode == Mode::Cluster && !has_hash_tag(&stream) {
        return Err(
            "on a cluster, Symfony's two keys need one slot; name the stream with a hash tag, as in `{messages}`"
                .into(),
        );
    }
    let options = QueueOptions {
        group: path.next().or(group).unwrap_or_else(|| "symfony".into()),
        lease: settings.take_lease()?,
        auto_setup: settings.take_bool("auto_setup")?.unwrap_or(true),
        delete_after_ack: settings.take_bool("delete_after_ack")?.unwrap_or(true),
        is_shared: settings.speaks_symfony,
    };
    Ok((address, stream, options))
}

fn address(settings: &mut TransportSettings, hosts: &str) -> Result<Address, InvalidSetting> {
    let mut nodes: Vec<String> = hosts.split(',').filter(|host| !host.is_empty()).map(Into::into).collect();
    match settings.take("host") {
        // `host[a]` has the host as its key, and `host[]=a` as its value.
        Some(Value::Object(listed)) => nodes.extend(listed.into_iter().map(|entry| match entry {
            (position, Value::String(host)) if position.parse::<usize>().is_ok() => host,
            (host, _) => host,
        })),
        Some(Value::String(host)) if nodes.is_empty() => nodes.push(host),
        Some(Value::String(_) | Value::Null) | None => {}
        Some(listed) => {
            let refuse =
                |_| InvalidSetting { option: Some("host".into()), reason: "expected a host, or a list of them".into() };
            nodes.extend(serde_json::from_value::<Vec<String>>(listed).map_err(refuse)?);
        }
    }
    let master = settings.take_text("sentinel_master")?.or(settings.take_text("redis_sentinel")?);
    let is_cluster = settings.take_bool("cluster")?.or(settings.take_bool("redis_cluster")?).unwrap_or(nodes.len() > 1);
    let port = settings.take_number::<u16>("port")?.unwrap_or(if master.is_some() { 26379 } else { 6379 });
    nodes.extend(nodes.is_empty().then(|| "127.0.0.1".into()));
    for node in nodes.iter_mut().filter(|node| !node.starts_with('/') && (node.ends_with(']') || !node.contains(':'))) {
        *node = format!("{node}:{port}");
    }
    // With one part, it is the password.
    let (login, auth) = (settings.dsn.expose_login(), settings.take_text("auth")?);
    let (user, password) = match login {
        Some((user, Some(password))) => (Some(user).filter(|user| !user.is_empty()), Some(password)),
        login => (None, login.map(|(password, _)| password).or(auth)),
    };
    Ok(Address {
        nodes,
        is_secure: settings.dsn.scheme().ends_with("ss") || settings.dsn.scheme() == "valkeys",
        user,
        password,
        database: settings.take_number("dbindex")?.unwrap_or(0),
        mode: master.map_or(if is_cluster { Mode::Cluster } else { Mode::Single }, Mode::Sentinel),
    })
}
