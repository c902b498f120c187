//! SIGTERM and SIGINT.

use crate::support::*;

on_backends!(durable:
    a_signal_waits_for_handlers_and_keeps_their_leases,
    a_stuck_handler_is_given_up_when_the_grace_ends,
    a_second_signal_ends_the_wait,
);

async fn a_signal_waits_for_handlers_and_keeps_their_leases(backend: Backend) {
    let app = App::with_renewable_lease(backend);
    app.dispatch([Job::doing(0, Act::Sleep(TAKEOVER_MILLIS)), Job::new(1)]).await;
    let stopping = app.spawn("consume async --concurrency 1");
    app.ledger.has(1, "start").await;

    let (stopped, other) = tokio::join!(stopping.terminate(), app.run("consume async --stop-when-empty"));

    assert_has!(stopped.ok().stderr, "handled=1");
    other.ok();
    assert_eq!((app.ledger.ids("start"), app.ledger.sorted("done")), (vec![0, 1], vec![0, 1]));
}

async fn a_stuck_handler_is_given_up_when_the_grace_ends(backend: Backend) {
    let app = App::on(backend);
    app.dispatch((0..3).map(|id| Job::doing(id, Act::Block(3_600_000)))).await;
    let worker = app.spawn("consume async --grace 0.2");
    app.ledger.has(2, "start").await;

    worker.terminate().await.ok();

    assert_eq!(app.counts("async").await, [3, 0, 0]);
}

async fn a_second_signal_ends_the_wait(backend: Backend) {
    let app = App::on(backend);
    app.dispatch([Job::doing(0, Act::Wait)]).await;
    let worker = app.spawn("consume async --grace 1h");
    app.ledger.has(1, "start").await;

    worker.signal("INT");
    app.ledger.until(|| worker.stderr().contains("stopping")).await;
    worker.terminate().await.ok();

    assert_eq!(app.counts("async").await, [1, 0, 0]);
}

#[tokio::test]
async fn the_file_can_name_other_signals() {
    let app = App::with(Backend::memory(), "stop_worker_on_signals: [SIGHUP]");
    let worker = app.spawn("consume async");
    app.ledger.has(1, "worker").await;

    worker.signal("HUP");

    assert_has!(worker.finish().await.ok().stderr, "stopped");
}
