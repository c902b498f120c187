//! msgq alone, in real processes, on inputs other than those that it is compared on.

mod loads;
mod pages;
mod rig;
mod running;

use anyhow::Result;
use serde::Serialize;

use crate::systems::Backend;

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// Bodies of 100 B, 10 KB and 1 MB
    Bodies,
    /// Handlers of 1 ms, 100 ms and both
    Handlers,
    /// Several worker processes, ten priorities, and half the messages failing once
    Mixes,
    /// Unique keys, limits, batches, transactions and the relay
    Features,
    /// What `--listen` costs a drain
    Metrics,
    /// What PostgreSQL's notifications cost 100 callers
    Notifications,
    /// A million waiting, a million delayed and 100,000 failed messages
    Large,
    /// Start-up, an idle worker, and the time from dispatch to a handler in another process
    Idle,
    /// 1,000 schedules
    Schedules,
    /// Four workers under one rate limit, one of them killed
    Limit,
    /// Producers and a worker together
    Soak,
    /// The same on PostgreSQL, while an old snapshot keeps every dead row
    Snapshot,
    /// A dispatch that is handled at once
    InProcess,
}

#[derive(Serialize)]
pub struct Figure {
    backend: Backend,
    what: String,
    value: f64,
}

/// The figures of one backend.
pub struct Figures {
    backend: Backend,
    all: Vec<Figure>,
}

impl Figures {
    fn add(&mut self, what: impl Into<String>, value: f64) {
        let (backend, what) = (self.backend, what.into());
        eprintln!("{backend:?} {what}: {value:.2}");
        self.all.push(Figure { backend, what, value });
    }
}

impl Probe {
    pub async fn run(self, backend: Backend, soak_seconds: u64) -> Result<Vec<Figure>> {
        let figures = &mut Figures { backend, all: Vec::new() };
        match self {
            Self::Bodies => loads::bodies(figures).await,
            Self::Handlers => loads::handlers(figures).await,
            Self::Mixes => loads::mixes(figures).await,
            Self::Features => loads::features(figures).await,
            Self::Metrics => loads::metrics(figures).await,
            Self::Notifications => loads::notifications(figures).await,
            Self::Large => loads::large(figures).await,
            Self::Idle => running::idle(figures).await,
            Self::Schedules => running::schedules(figures).await,
            Self::Limit => running::limit(figures).await,
            Self::Soak => running::soak(figures, soak_seconds).await,
            Self::Snapshot => running::snapshot(figures, soak_seconds).await,
            Self::InProcess => running::in_process(figures).await,
        }?;
        Ok(std::mem::take(&mut figures.all))
    }
}

/// A row for each figure, and a column for each backend.
pub fn table(backends: &[Backend], figures: &[Figure]) -> String {
    let names: String = backends.iter().map(|backend| format!(" {} |", backend.name())).collect();
    let (mut table, mut seen) =
        (format!("| |{names}\n|---|{}\n", "---:|".repeat(backends.len())), std::collections::HashSet::new());
    for Figure { what, .. } in figures.iter().filter(|figure| seen.insert(&figure.what)) {
        let cell = |backend: &Backend| {
            let figure = figures.iter().find(|figure| figure.backend == *backend && figure.what == *what);
            format!(" {} |", figure.map(|figure| crate::report::rounded(figure.value)).unwrap_or_default())
        };
        table += &format!("| {what} |{}\n", backends.iter().map(cell).collect::<String>());
    }
    table
}
