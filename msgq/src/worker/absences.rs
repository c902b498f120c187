//! The transports that a shared outbox cannot reach. Left in place, their messages would fill every claim.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::message::{BackendError, Due};

/// Each try writes the whole backlog anew, so they get rarer as an outage goes on.
const SHORTEST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_mins(1);

#[derive(Default)]
pub(super) struct Absences(Mutex<HashMap<Arc<str>, Absence>>);

struct Absence {
    since: Timestamp,
    until: Timestamp,
}

impl Absences {
    /// When the transport is next worth a try.
    pub fn until(&self, transport: &str) -> Option<Timestamp> {
        self.0.lock().get(transport).map(|absence| absence.until)
    }

    /// Notes a failed try, and returns the time of the next. All messages get the same, which keeps their order.
    pub fn note(&self, transport: &Arc<str>, tried_at: Timestamp, now: Timestamp, error: &BackendError) -> Timestamp {
        let mut all = self.0.lock();
        let absence = all.entry(Arc::clone(transport)).or_insert(Absence { since: tried_at, until: now });
        if absence.until <= now {
            let wait = now.duration_since(absence.since).unsigned_abs().clamp(SHORTEST, LONGEST);
            tracing::warn!(transport = &**transport, %error, "cannot relay; trying again in {wait:.0?}");
            absence.until = Due::After(wait).from(now);
        }
        absence.until
    }

    pub fn end(&self, transport: &str) {
        self.0.lock().remove(transport);
    }
}
