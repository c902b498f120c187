//! Limits and shutdown.

use crate::support::*;

on_backends!(all:
    limits_stop_a_worker_at_the_count,
    time_and_memory_limits_let_running_handlers_finish,
    shutdown_gives_back_without_spending_a_retry,
    dropping_a_worker_gives_back_its_messages,
    what_ends_during_the_shutdown_does_not_run_again,
);

async fn limits_stop_a_worker_at_the_count(backend: Backend) {
    let app = App::on(backend);
    let messenger =
        app.dispatch((0..200).map(|id| Job::doing(id, if id % 60 == 59 { Act::Refuse } else { Act::Succeed }))).await;

    messenger.worker(["async"]).limit(50).run().await.unwrap();
    assert_eq!(app.ledger.sorted("start"), range(50));

    messenger.worker(["async"]).concurrency(1).failure_limit(2).run().await.unwrap();
    assert_eq!(app.ledger.sorted("start"), range(120));

    drain(&messenger).await;
    assert_eq!(app.ledger.sorted("start"), range(200));
}

#[tokio::test]
async fn a_count_that_is_reached_does_not_ask_handlers_to_end() {
    #[derive(Message, Serialize, Deserialize)]
    struct Last;

    #[message_handler]
    async fn last(_: &Last, shutdown: Shutdown, ledger: Inject<Ledger>) {
        tokio::time::sleep(millis(50)).await;
        ledger.note("asked", shutdown.is_requested().into(), None);
    }
    let app = App::on(Backend::memory());
    let messenger = app.messenger().await;
    messenger.bus().dispatch(Last).via("async").await.unwrap();

    messenger.worker(["async"]).limit(1).run().await.unwrap();

    assert_eq!(app.ledger.ids("asked"), [0]);
}

async fn time_and_memory_limits_let_running_handlers_finish(backend: Backend) {
    let app = App::on(backend);
    let messenger = app.dispatch((0..3).map(|id| Job::doing(id, Act::Watch))).await;
    let worker = || messenger.worker(["async"]).concurrency(1).grace(millis(0));

    worker().time_limit(millis(300)).run().await.unwrap();
    worker().memory_limit(1024).run().await.unwrap();

    assert!(app.ledger.ids("start").len() <= 2);
    assert_eq!(app.ledger.ids("start"), app.ledger.ids("done"));
}

async fn shutdown_gives_back_without_spending_a_retry(backend: Backend) {
    let app = App::on(backend);
    let messenger = app.dispatch([Job::doing(0, Act::Watch), Job::doing(1, Act::Wait), Job::new(2)]).await;

    messenger.worker(["async"]).concurrency(2).grace(millis(500)).run_until(app.ledger.has(2, "start")).await.unwrap();
    assert_eq!(app.ledger.ids("done"), [0]);

    app.ledger.open_gate();
    drain(&messenger).await;
    assert_eq!(app.ledger.sorted("done"), range(3));
    assert!(app.ledger.envelopes("done").iter().all(|done| done.retry_count() == 0));
}

async fn dropping_a_worker_gives_back_its_messages(backend: Backend) {
    let app = App::on(backend.with_lease(3600));
    let messenger = app.dispatch([Job::doing(0, Act::Wait)]).await;

    tokio::select! {
        result = messenger.worker(["async"]).run() => panic!("{result:?}"),
        () = app.ledger.has(1, "start") => {}
    }

    messenger.worker(["async"]).grace(millis(0)).run_until(app.ledger.has(2, "start")).await.unwrap();
    assert_eq!(app.ledger.ids("start"), [0, 0]);
}

async fn what_ends_during_the_shutdown_does_not_run_again(backend: Backend) {
    const COUNT: u64 = 4000;
    let app = App::on(backend);
    // While the first one runs, no acknowledgement can stand for earlier messages too.
    let messenger =
        app.dispatch((0..COUNT).map(|id| Job::doing(id, if id == 0 { Act::Watch } else { Act::Succeed }))).await;

    messenger.worker(["async"]).run_until(app.ledger.has(2000, "done")).await.unwrap();

    // A broker takes back what was left unacknowledged before it stores a later message.
    messenger.bus().dispatch(Job::new(COUNT)).await.unwrap();
    let all_started = app.ledger.has(COUNT as usize + 1, "start");
    messenger.worker(["async"]).run_until(all_started).await.unwrap();
    assert_eq!((app.ledger.sorted("start"), app.counts("async").await[0]), (range(COUNT + 1), 0));
}
