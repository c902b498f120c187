//! Small replies that are ready together for one msgq process share a message, since a broker's cost is for each.
//!
//! Other clients name their own reply queues, and so get each reply by itself.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::wire::CONTENT_TYPE;
use crate::serializer::{Encoded, Headers};
use crate::transport::{Due, Outgoing, REPLY_PREFIX};

/// The body is `[[<headers>,"<body>"],..]`.
const VERSION_1: &str = "application/vnd.msgq.replies.v1+json";
const LARGEST_REPLY: usize = 2048;
const MOST_REPLIES: usize = 64;

/// Takes and returns messages with their addresses.
pub(super) fn pack<'a>(replies: &[(&'a str, &'a Outgoing)]) -> Vec<(&'a str, Cow<'a, Outgoing>)> {
    let (mut messages, mut small) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for &(address, reply) in replies {
        let may_share = address.starts_with(REPLY_PREFIX) && reply.encoded.size() <= LARGEST_REPLY;
        match may_share.then(|| str::from_utf8(&reply.encoded.body)) {
            Some(Ok(body)) => small.entry(address).or_default().push((reply, body)),
            _ => messages.push((address, Cow::Borrowed(reply))),
        }
    }
    for (address, replies) in small {
        messages.extend(replies.chunks(MOST_REPLIES).map(|replies| (address, together(replies))));
    }
    messages
}

fn together<'a>(replies: &[(&'a Outgoing, &str)]) -> Cow<'a, Outgoing> {
    if let [(alone, _)] = replies {
        return Cow::Borrowed(alone);
    }
    let parts = Vec::from_iter(replies.iter().map(|(reply, body)| (&reply.encoded.headers, body)));
    // Strings always serialize.
    let body = serde_json::to_vec(&parts).unwrap_or_default();
    let encoded = Encoded { body, headers: Headers::from([(CONTENT_TYPE.into(), VERSION_1.into())]) };
    Cow::Owned(Outgoing { encoded, due: Due::NOW, priority: 0 })
}

/// The replies in a message. One that cannot be read stays whole, and counts as a stray.
pub(super) fn unpack(message: Encoded) -> Vec<Encoded> {
    let is_bundle = message.headers.get(CONTENT_TYPE).is_some_and(|kind| kind == VERSION_1);
    match is_bundle.then(|| serde_json::from_slice::<Vec<(Headers, String)>>(&message.body)) {
        Some(Ok(parts)) => parts.into_iter().map(|(headers, body)| Encoded { body: body.into(), headers }).collect(),
        _ => vec![message],
    }
}
