//! What became of each accepted job.

use std::collections::HashSet;

use super::{App, Job, Value};

/// What the ledger and the failure transport say of the accepted messages.
#[derive(Debug)]
pub struct Audit {
    pub lost: Vec<u64>,
    pub parked: usize,
    pub repeats: usize,
}

impl App {
    pub async fn audit(&self, accepted: &[u64]) -> Audit {
        let id = |failed: &Value| serde_json::from_str::<Job>(failed["body"].as_str().unwrap()).unwrap().id;
        let (parked, done) = (HashSet::<_>::from_iter(self.failed().await.iter().map(id)), self.ledger.ids("done"));
        let handled = HashSet::<_>::from_iter(done.iter().copied());
        let lost = accepted.iter().copied().filter(|id| !handled.contains(id) && !parked.contains(id)).collect();
        Audit { lost, parked: parked.len(), repeats: done.len() - handled.len() }
    }
}
