//! Sizes a lane's reserve to what its handlers will start in the next few tens of milliseconds.

use std::time::{Duration, Instant};

const HORIZON: Duration = Duration::from_millis(50);
/// Beyond this a claim gets no cheaper for each message.
pub(super) const MAX_CLAIM: usize = 2048;
/// While one claim is handled, the next is made.
const MAX_RESERVE: usize = MAX_CLAIM * 2;

pub(super) struct Prefetch {
    /// The reserve as last worked out.
    pub target: usize,
    most: usize,
    updated_at: Instant,
    finished: u32,
    busy: Duration,
    /// A decaying count of finished messages: about their rate times half the horizon.
    recent: f64,
    seconds_each: f64,
}

impl Prefetch {
    pub fn new(is_allowed: bool) -> Self {
        Self {
            target: 0,
            most: if is_allowed { MAX_RESERVE } else { 0 },
            updated_at: Instant::now(),
            finished: 0,
            busy: Duration::ZERO,
            recent: 0.0,
            seconds_each: 0.0,
        }
    }

    pub fn count(&mut self, took: Duration) {
        self.finished = self.finished.saturating_add(1);
        self.busy += took;
    }

    /// Takes the lower of two estimates. The rate alone would mistake slow handlers that end
    /// together for fast ones; the time each takes would ignore that slots share cores.
    pub fn update(&mut self, slots: usize) {
        let now = Instant::now();
        let age = (now - self.updated_at).div_duration_f64(HORIZON / 2).max(f64::EPSILON);
        let (finished, busy) = (f64::from(std::mem::take(&mut self.finished)), std::mem::take(&mut self.busy));
        self.updated_at = now;

        let older = self.recent * (-age).exp();
        self.recent = older + finished * -(-age).exp_m1() / age;
        if finished > 0.0 {
            self.seconds_each = (self.seconds_each * older + busy.as_secs_f64()) / (older + finished);
        }
        let by_duration = slots as f64 * HORIZON.as_secs_f64() / self.seconds_each;
        self.target = ((self.recent * 2.0).min(by_duration) as usize).min(self.most);
    }
}
