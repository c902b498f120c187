//! Symfony's DSN and options: `amqp[s]://user:password@host:port,host:port/<vhost>/<exchange>`.

use std::time::Duration;

use lapin::ExchangeKind;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde_json::Value;

use super::CONFIRM_TIMEOUT;
use super::topology::{Binding, Exchange, Flags, Queue, Topology};
use crate::transport::{InvalidSetting, TransportSettings, decoded};

const SECOND: Duration = Duration::from_secs(1);
/// Leaves room for the suffixes of the queues that go with it.
const LONGEST_NAME: usize = 200;

type Taken<T> = Result<T, InvalidSetting>;

/// How to reach a broker. It has the password, and so no `Debug`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub nodes: Vec<(String, u16)>,
    pub vhost: String,
    pub user: String,
    pub password: String,
    pub tls: Option<Tls>,
    pub heartbeat: u16,
    pub frame_max: Option<u32>,
    pub connect_timeout: Duration,
    pub connection_name: String,
}

/// Paths of PEM files.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Tls {
    pub authority: Option<String>,
    pub identity: Option<(String, String)>,
}

fn name(name: &str) -> Result<String, String> {
    if name.len() <= LONGEST_NAME {
        Ok(name.into())
    } else {
        Err(format!("expected a name of up to {LONGEST_NAME} bytes"))
    }
}

pub(super) fn take(settings: &mut TransportSettings) -> Taken<(Address, Topology)> {
    let location = settings.dsn.location().to_owned();
    let mut path = location.split('/').map(decoded);
    let hosts = path.next().unwrap_or_default();
    let mut path = path.filter(|part| !part.is_empty());
    let address = address(settings, &hosts, path.next())?;
    Ok((address, topology(settings, &name(&path.next().unwrap_or_else(|| "messages".into()))?)?))
}

fn address(settings: &mut TransportSettings, hosts: &str, vhost: Option<String>) -> Taken<Address> {
    let is_secure = settings.dsn.scheme() == "amqps";
    let (hosts, port) = (settings.take_text("host")?.unwrap_or_else(|| hosts.into()), settings.take_number("port")?);
    let node = |node: &str| {
        let (host, own_port) = node
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host, Some(port.parse().ok()?))))
            .unwrap_or((node, None));
        let host = if host.is_empty() { "localhost" } else { host.trim_matches(['[', ']']) };
        (host.to_owned(), port.or(own_port).unwrap_or(if is_secure { 5671 } else { 5672 }))
    };
    let (own_user, own_password) = settings.dsn.expose_login().unzip();
    let (user, password) =
        ([settings.take_text("login")?, settings.take_text("user")?], settings.take_text("password")?);
    // These tune PHP's client, and have no counterpart here.
    for option in
        ["read_timeout", "write_timeout", "rpc_timeout", "channel_max", "persistent", "retry", "prefetch_count"]
    {
        settings.take(option);
    }
    let mut path = |option| settings.take_text(option).map(|path| path.filter(|path| !path.is_empty()));
    let (authority, cert, key) = (path("cacert")?, path("cert")?, path("key")?);
    if cert.is_some() != key.is_some() {
        return Err("`cert` and `key` go together; if one file holds both, name it twice".into());
    }
    if !is_secure && (authority.is_some() || cert.is_some()) {
        return Err("`amqp://` is not encrypted, and uses no certificates; write `amqps://`".into());
    }
    let tls = Tls { authority, identity: cert.zip(key) };
    if settings.take_bool("verify")? == Some(false) {
        return Err("the broker's certificate is always verified; name its authority as `cacert`".into());
    }
    Ok(Address {
        nodes: hosts.split(',').map(node).collect(),
        vhost: name(&settings.take_text("vhost")?.or(vhost).unwrap_or_else(|| "/".into()))?,
        user: own_user.or(user.into_iter().flatten().next()).unwrap_or_else(|| "guest".into()),
        password: own_password.flatten().or(password).unwrap_or_else(|| "guest".into()),
        tls: is_secure.then_some(tls),
        heartbeat: settings.take_number("heartbeat")?.filter(|seconds| *seconds > 0).unwrap_or(15),
        frame_max: settings.take_number("frame_max")?,
        connect_timeout: settings
            .take_duration("connect_timeout", SECOND)?
            .filter(|limit| !limit.is_zero())
            .unwrap_or(SECOND * 5),
        connection_name: settings.take_text("connection_name")?.unwrap_or_else(|| "msgq".into()),
    })
}

fn topology(settings: &mut TransportSettings, default_name: &str) -> Taken<Topology> {
    let queues: Vec<_> = match settings.take_map("queues")? {
        Some(mut queues) => {
            queues.take_all_maps()?.into_iter().map(|(name, options)| queue(&name, options)).collect::<Taken<_>>()?
        }
        None => vec![Queue::plain(default_name)],
    };
    let queues =
        if settings.speaks_symfony { queues.into_iter().map(Queue::without_defaults).collect() } else { queues };
    let mut delay_prefix = None;
    if let Some(mut delay) = settings.take_map("delay")? {
        delay_prefix = delay.take_with("exchange_name", name)?;
        // They describe Symfony's queue for each delay.
        (_, _) = (delay.take("queue_name_pattern"), delay.take("arguments"));
        delay.finish()?;
    }
    Ok(Topology {
        transport: settings.name.clone(),
        exchange: settings
            .take_map("exchange")?
            .map_or_else(|| Ok(Exchange::plain(default_name)), |options| exchange(default_name, options))?,
        queues,
        is_shared: settings.speaks_symfony,
        delay_prefix: format!("msgq.{}", delay_prefix.as_deref().unwrap_or("delays")),
        auto_setup: settings.take_bool("auto_setup")?.unwrap_or(true),
        confirm_timeout: settings
            .take_duration("confirm_timeout", SECOND)?
            .filter(|limit| !limit.is_zero())
            .unwrap_or(CONFIRM_TIMEOUT),
    })
}

fn exchange(default_name: &str, mut options: TransportSettings) -> Taken<Exchange> {
    let kind =
        options.take_text("type")?.filter(|kind| kind != "fanout").map_or(ExchangeKind::Fanout, ExchangeKind::Custom);
    let sources = options.take_map("bindings")?.map(|mut bindings| bindings.take_all_maps()).transpose()?;
    let source = |(source, mut options): (String, TransportSettings)| {
        let binding = binding(&mut options)?;
        options.finish().and(Ok((name(&source)?, binding)))
    };
    let exchange = Exchange {
        name: options.take_with("name", name)?.unwrap_or_else(|| default_name.into()),
        kind,
        flags: flags(&mut options)?,
        default_key: options.take_with("default_publish_routing_key", name)?.unwrap_or_default(),
        arguments: arguments(&mut options, "arguments")?,
        sources: sources.into_iter().flatten().map(source).collect::<Taken<_>>()?,
    };
    options.finish().map(|()| exchange)
}

fn queue(queue_name: &str, mut options: TransportSettings) -> Taken<Queue> {
    let (flags, binding, arguments) =
        (flags(&mut options)?, binding(&mut options)?, arguments(&mut options, "arguments")?);
    options.finish()?;
    Ok(Queue::new(name(queue_name)?, flags, binding, arguments))
}

fn binding(options: &mut TransportSettings) -> Taken<Binding> {
    let keys = match options.take("binding_keys") {
        Some(Value::Array(keys)) if !keys.is_empty() => keys,
        Some(Value::Object(keys)) => keys.into_iter().map(|(_, key)| key).collect(),
        Some(Value::Array(_)) | None => vec!["".into()],
        Some(key) => vec![key],
    };
    let keys = keys.iter().map(|key| name(&key.as_str().map_or_else(|| key.to_string(), str::to_owned)));
    Ok(Binding { keys: keys.collect::<Result<_, _>>()?, arguments: arguments(options, "binding_arguments")? })
}

/// The bits of PHP's `AMQP_DURABLE`, `AMQP_PASSIVE`, `AMQP_EXCLUSIVE` and `AMQP_AUTODELETE`.
fn flags(options: &mut TransportSettings) -> Taken<Flags> {
    let bits: u32 = options.take_number("flags")?.unwrap_or(2);
    Ok(Flags { durable: bits & 2 != 0, passive: bits & 4 != 0, exclusive: bits & 8 != 0, auto_delete: bits & 16 != 0 })
}

fn arguments(options: &mut TransportSettings, key: &'static str) -> Taken<FieldTable> {
    let mut table = FieldTable::default();
    for (name, value) in options.take_map(key)?.map(|mut map| map.take_all()).unwrap_or_default() {
        // A query string has only text, and the broker wants its own `x-` arguments typed.
        let typed = value
            .as_str()
            .filter(|_| name.starts_with("x-") && !name.starts_with("x-dead-letter"))
            .and_then(|text| text.parse().ok());
        let value = match typed.unwrap_or(value) {
            Value::Bool(truth) => AMQPValue::Boolean(truth),
            Value::String(text) => AMQPValue::LongString(text.into()),
            other => {
                AMQPValue::LongLongInt(other.as_i64().ok_or("an argument is text, a whole number, true or false")?)
            }
        };
        table.insert(ShortString::try_new(name).map_err(|_| "an argument's name is too long")?, value);
    }
    Ok(table)
}
