//! How a message maps to a row.

use std::time::Duration;

use jiff::Timestamp;

use super::session::{Row, SqlResult};
use crate::message::stamp::PriorityStamp;
use crate::serializer::{Encoded, read_headers};
use crate::transport::{Company, Delivery, Due, Outgoing, Receipt};

/// The columns that [`read`] reads.
pub(super) const DELIVERY: &str = "id, lease_token, priority_rank, available_at, headers, body";

/// The values of a new row.
pub(super) struct NewRow<'a> {
    /// The highest priority has rank 0, so that the index is ascending on every database.
    pub rank: i64,
    /// `available_at` is `due + is_relative * now`.
    pub due: i64,
    pub is_relative: i64,
    pub headers: String,
    pub body: &'a [u8],
}

impl NewRow<'_> {
    pub const COLUMNS: &'static str = "queue_name, priority_rank, available_at, headers, body";
}

impl<'a> From<&'a Outgoing> for NewRow<'a> {
    fn from(message: &'a Outgoing) -> Self {
        let (due, is_relative) = match message.due {
            Due::NOW => (0, 1),
            // One more makes up for the fraction that the database's clock dropped.
            Due::After(delay) => (millis(delay).saturating_add(1), 1),
            Due::At(time) => (time.as_millisecond() + i64::from(time.subsec_nanosecond() % 1_000_000 > 0), 0),
        };
        Self {
            rank: rank_of(message.priority),
            due,
            is_relative,
            // A map of strings always serializes.
            headers: serde_json::to_string(&message.encoded.headers).unwrap_or_default(),
            body: &message.encoded.body,
        }
    }
}

pub(super) fn rank_of(priority: u8) -> i64 {
    PriorityStamp::MAX.saturating_sub(priority).into()
}

/// Rounds up, and leaves room to add the present.
pub(super) fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(i64::MAX).min(i64::MAX / 2)
}

/// A random `lease_token`. It is negative for a message that runs alone, and 0 marks an unclaimed row.
pub(super) fn new_token(company: Company) -> i64 {
    // `fastrand` is seeded from the clock, which two processes may share.
    let random = (uuid::Uuid::new_v4().as_u64_pair().1 >> 1).cast_signed();
    if company == Company::Alone { -random } else { random }
}

pub(super) fn read(row: &dyn Row) -> SqlResult<Delivery> {
    Ok(delivery([row.int(0)?, row.int(1)?, row.int(2)?, row.int(3)?], row.bytes(4)?, row.bytes(5)?))
}

/// Takes a row as it was before the claim: a token that is still set shows a lapsed lease.
pub(super) fn delivery([id, token, rank, available_at]: [i64; 4], headers: &[u8], body: &[u8]) -> Delivery {
    Delivery {
        receipt: Receipt { claim: token.cast_unsigned(), message: id.cast_unsigned() },
        encoded: Encoded { body: body.to_vec(), headers: read_headers(headers) },
        priority: PriorityStamp::MAX.saturating_sub(u8::try_from(rank).unwrap_or(u8::MAX)),
        due_at: Timestamp::from_millisecond(available_at).ok(),
        lapsed: (token != 0).then_some(if token < 0 { Company::Alone } else { Company::Shared }),
    }
}

pub(super) fn id_and_size(row: &dyn Row) -> SqlResult<(i64, usize)> {
    Ok((row.int(0)?, row.int(1)?.try_into().unwrap_or(0)))
}
