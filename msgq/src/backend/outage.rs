//! Keeps an outage from turning into duplicates.
//!
//! While a backend is locked or away nobody can renew. So a lease is taken over only if it had
//! expired before an earlier claim got through, and its holder has had time to renew since.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A connection that rested longer may have been cut, so it is tried before a write depends on it.
pub(super) const TRUSTED_REST: Duration = Duration::from_secs(1);
pub(super) const PING_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct OutageGuard {
    time_to_renew: Duration,
    /// The moment that is safe, and a later claim's that will be once it has aged.
    moments: Mutex<(Instant, Option<Instant>)>,
}

impl OutageGuard {
    pub fn new(lease: Duration) -> Self {
        let safe = Instant::now().checked_sub(lease).unwrap_or_else(Instant::now);
        let time_to_renew = (lease / 2).clamp(Duration::from_millis(250), Duration::from_secs(2));
        Self { time_to_renew, moments: Mutex::new((safe, None)) }
    }

    /// A lease counts as lapsed only if it had expired by this moment.
    pub fn lapsed_by(&self) -> Instant {
        let (safe, candidate) = &mut *self.moments.lock();
        *safe = candidate.take_if(|candidate| candidate.elapsed() >= self.time_to_renew).unwrap_or(*safe);
        *safe
    }

    pub fn note_claim(&self) {
        self.moments.lock().1.get_or_insert_with(Instant::now);
    }
}
