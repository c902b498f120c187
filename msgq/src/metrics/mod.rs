//! `/metrics`, `/healthz` and `/readyz` for the workers of one process. `consume --listen` serves them.
//!
//! ```
//! # async fn app(messenger: msgq::Messenger) -> axum::Router {
//! axum::Router::new().merge(msgq::metrics::router(&messenger))
//! # }
//! ```

mod scrape;
mod tallies;

use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tallies::Tallies;

use crate::admin::Depths;
use crate::messenger::Messenger;
use crate::worker::Source;

/// How long handlers may block every thread of their runtime before the worker counts as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(2);

struct Monitor {
    messenger: Messenger,
    tallies: Tallies,
    depths: Depths,
    /// When the handlers' runtime last ran a task.
    pulse: Mutex<Instant>,
}

/// Starts measuring, and returns the three routes. Call it on the runtime that runs the workers.
pub fn router<S>(messenger: &Messenger) -> Router<S> {
    let observer = messenger.0.engine.observers.observer.get_or_init(|| Arc::new(Tallies::default()));
    let tallies = (&**observer as &dyn Any).downcast_ref::<Tallies>().cloned().unwrap_or_default();
    let (messenger, depths) = (messenger.clone(), Depths::new(messenger));
    let monitor = Arc::new(Monitor { messenger, tallies, depths, pulse: Instant::now().into() });
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(beat(Arc::downgrade(&monitor)));
    }
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .with_state(monitor)
}

async fn beat(monitor: Weak<Monitor>) {
    while monitor.upgrade().map(|monitor| *monitor.pulse.lock() = Instant::now()).is_some() {
        tokio::time::sleep(STUCK_AFTER / 10).await;
    }
}

async fn metrics(State(monitor): State<Arc<Monitor>>) -> Result<impl IntoResponse, StatusCode> {
    let text = scrape::render(monitor.tallies.clone(), &monitor.depths)
        .await
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

fn verdict(fault: Option<String>) -> (StatusCode, String) {
    fault.map_or((StatusCode::OK, "ok\n".into()), |fault| (StatusCode::SERVICE_UNAVAILABLE, fault + "\n"))
}

async fn health(State(monitor): State<Arc<Monitor>>) -> (StatusCode, String) {
    let silence = monitor.pulse.lock().elapsed();
    verdict((silence > STUCK_AFTER).then(|| format!("handlers have blocked every thread for {silence:.0?}")))
}

async fn readiness(State(monitor): State<Arc<Monitor>>) -> (StatusCode, String) {
    let consumed = monitor.messenger.0.engine.observers.consumed();
    let faults: Vec<_> = join_all(consumed.iter().cloned().map(ping)).await.into_iter().flatten().collect();
    verdict(if consumed.is_empty() {
        Some("no worker is running".into())
    } else {
        (!faults.is_empty()).then(|| faults.join("\n"))
    })
}

/// The answer is public, so it gives no reason. The worker's log has that.
async fn ping(source: Arc<Source>) -> Option<String> {
    let answer =
        tokio::time::timeout(PING_TIMEOUT, source.endpoint.call(|transport| async move { transport.ping().await }))
            .await;
    (!matches!(answer, Ok(Ok(())))).then(|| format!("`{}` is unreachable", source.name()))
}
