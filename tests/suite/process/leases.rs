//! Leases.

use crate::support::*;

on_backends!(durable:
    a_lease_is_renewed_while_handlers_block_every_thread,
    a_worker_that_lost_its_lease_cannot_settle,
);

async fn a_lease_is_renewed_while_handlers_block_every_thread(backend: Backend) {
    let app = App::with_renewable_lease(backend);
    app.dispatch((0..2).map(|id| Job::doing(id, Act::Block(TAKEOVER_MILLIS)))).await;

    // The process has two runtime threads.
    let blocked = app.spawn("consume async --stop-when-empty");
    app.ledger.has(2, "start").await;
    app.run("consume async --stop-when-empty").await.ok();
    blocked.finish().await.ok();

    assert_eq!(app.ledger.sorted("start"), [0, 1]);
}

async fn a_worker_that_lost_its_lease_cannot_settle(backend: Backend) {
    let app = App::with_renewable_lease(backend);
    app.dispatch([Job::doing(1, Act::Watch)]).await;
    let frozen = app.spawn("consume async");
    app.ledger.has(1, "start").await;
    app.backend.freeze(&frozen).await;
    let successor = app.spawn("consume async");
    app.ledger.has(2, "start").await;

    frozen.signal("CONT");
    assert_has!(frozen.terminate().await.ok().stderr, "lease");
    assert_eq!((app.ledger.ids("done").len(), app.counts("async").await), (1, app.visible([0, 0, 1])));

    successor.terminate().await.ok();
    assert_eq!(app.counts("async").await, [0, 0, 0]);
}
