//! Headers that tell a transport or worker what to do with a message. AMQP maps some to its properties.

/// Where the reply to a request goes.
pub const REPLY_TO: &str = "msgq-reply-to";
/// Pairs a reply with its request.
pub const CORRELATION_ID: &str = "msgq-correlation-id";
/// When nobody waits for a request's reply any more, in milliseconds since 1970.
pub const EXPIRES_AT: &str = "msgq-expires-at";
/// Marks a reply as the failure of its request, with the error's text.
pub const ERROR: &str = "msgq-error";
/// The transport to which an outbox's relay moves the message.
pub const RELAY_TO: &str = "msgq-relay-to";
/// The AMQP routing key.
pub const ROUTING_KEY: &str = "msgq-routing-key";
/// The message is in a failure transport, and keeps its routing key only for a replay.
pub const PARKED: &str = "msgq-parked";
/// How often its lease has lapsed. It stands apart from the stamps, so that telling a suspect costs no parsing.
pub const LAPSES: &str = "msgq-lapses";
/// The digest of its unique key.
pub const UNIQUE: &str = "msgq-unique";
/// When a rate limit expects it back, in milliseconds since 1970.
pub const TURN: &str = "msgq-turn";

/// From so many lapses on, a message runs alone.
pub const SUSPECT_AT: u32 = 2;

pub fn lapses(headers: &super::Headers) -> u32 {
    headers.get(LAPSES).and_then(|count| count.parse().ok()).unwrap_or(0)
}
