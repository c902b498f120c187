//! Unique keys, locks, batches and pauses.

use futures_util::future::try_join_all;

use crate::support::*;

on_backends!(all:
    a_key_is_taken_while_its_message_waits_runs_or_awaits_a_retry,
    of_many_dispatches_of_one_key_one_is_stored,
    a_locked_key_takes_no_slot_and_holds_up_no_other,
    a_batch_is_flushed_by_size_time_and_shutdown,
    a_pause_holds_for_running_and_later_workers,
);
on_backends!(sql: a_key_is_taken_if_and_only_if_its_transaction_commits);
on_backends!(sql_server: a_failed_dispatch_leaves_its_key_free);

#[derive(Message, Serialize, Deserialize)]
struct Line;

#[message_handler(batch = 1000, wait = "50ms")]
async fn print(batch: Batch<Line>, ledger: Inject<Ledger>) {
    batch.iter().for_each(|_| ledger.note("line", 0, None));
}

async fn is_duplicate(messenger: &Messenger, job: Job) -> bool {
    messenger.bus().dispatch(job).unique("key\0'é").await.unwrap().was_duplicate()
}

async fn a_key_is_taken_while_its_message_waits_runs_or_awaits_a_retry(backend: Backend) {
    let app = App::on(backend);
    let messenger = app.messenger().await;

    // After a final failure the key is free, and so it is after a success.
    for job in [Job::doing(1, Act::Refuse), Job::new(2)] {
        assert!(!is_duplicate(&messenger, job).await);
        assert!(is_duplicate(&messenger, Job::new(100)).await);
        drain(&messenger).await;
    }
    assert!(!is_duplicate(&messenger, Job::doing(3, Act::Watch)).await);
    let running = async {
        app.ledger.has(3, "start").await;
        assert!(is_duplicate(&messenger, Job::new(101)).await);
    };
    messenger.worker(["async"]).run_until(running).await.unwrap();
    assert!(!is_duplicate(&messenger, Job::doing(4, Act::Fail(1))).await);
    messenger.worker(["async"]).limit(1).run().await.unwrap();
    assert!(is_duplicate(&messenger, Job::new(102)).await);

    messenger.worker(["async"]).run_until(app.ledger.has(3, "done")).await.unwrap();
    assert_eq!(app.ledger.ids("start"), [1, 2, 3, 4, 4]);
}

async fn of_many_dispatches_of_one_key_one_is_stored(backend: Backend) {
    let app = App::on(backend);
    let messengers =
        futures_util::future::join_all((0..app.backend.most_processes().min(4)).map(|_| app.messenger())).await;
    let dispatch = |(messenger, id): (&Messenger, u64)| {
        messenger.bus().dispatch(Job::new(id / 8)).unique((id / 8).to_string()).into_future()
    };

    let sent = try_join_all(messengers.iter().cycle().zip(0..400).map(dispatch)).await.unwrap();

    assert_eq!(sent.iter().filter(|envelope| !envelope.was_duplicate()).count(), 50);
    drain(&messengers[0]).await;
    assert_eq!(app.ledger.sorted("done"), range(50));
}

async fn a_failed_dispatch_leaves_its_key_free(backend: Backend) {
    let absent = format!("127.0.0.1:{}", free_port());
    let broken = backend.dsn("broken").replace(backend.address(), &absent);
    let app = App::with(backend, &format!("transports: {{ other: '{broken}' }}"));
    let messenger = app.messenger().await;

    messenger.bus().dispatch(Job::new(1)).unique("key").via("other").await.unwrap_err();

    assert!(!messenger.bus().dispatch(Job::new(2)).unique("key").await.unwrap().was_duplicate());
}

async fn a_key_is_taken_if_and_only_if_its_transaction_commits(backend: Backend) {
    let (sql, app) = (backend.sql().await, App::on(backend));
    let messenger = app.messenger().await;
    app.run("setup-transports").await.ok();
    let dispatch = |id| messenger.bus().dispatch(Job::new(id)).unique("key");

    with_pool!(&sql, pool => {
        let mut rolled_back = pool.begin().await.unwrap();
        assert!(!dispatch(1).in_transaction(&mut rolled_back).await.unwrap().was_duplicate());
        rolled_back.rollback().await.unwrap();

        let mut committed = pool.begin().await.unwrap();
        assert!(!dispatch(2).in_transaction(&mut committed).await.unwrap().was_duplicate());
        assert!(dispatch(3).in_transaction(&mut committed).await.unwrap().was_duplicate());
        committed.commit().await.unwrap();
    });

    assert!(dispatch(4).await.unwrap().was_duplicate());
    drain(&messenger).await;
    assert!(!dispatch(5).await.unwrap().was_duplicate());
    assert_eq!(app.ledger.ids("done"), [2]);
}

async fn a_locked_key_takes_no_slot_and_holds_up_no_other(backend: Backend) {
    let app = App::with(backend, "routing: { Locked: async }");
    let messenger = app.messenger().await;
    messenger.bus().dispatch(Locked(999)).await.unwrap();

    let watch = async {
        app.ledger.has(1, "enter").await;
        messenger.bus().dispatch_all((0..10).chain(1000..1010).map(Locked)).await.unwrap();
        app.ledger.has(10, "leave").await;
        assert_eq!(app.ledger.sorted("enter"), Vec::from_iter(999..1010));
        app.ledger.open_gate();
        app.ledger.has(21, "leave").await;
    };
    messenger.worker(["async"]).concurrency(2).run_until(watch).await.unwrap();

    assert!(app.ledger.envelopes("enter").iter().all(|envelope| envelope.retry_count() == 0));
}

async fn a_batch_is_flushed_by_size_time_and_shutdown(backend: Backend) {
    let app = App::with(backend, "routing: { Row: async, Line: async }");
    let messenger = app.messenger().await;
    messenger.bus().dispatch_all((0..120).map(Row)).await.unwrap();

    let watch = async {
        app.ledger.has(99, "row").await;
        messenger.bus().dispatch(Line).await.unwrap();
        app.ledger.has(1, "line").await;
        assert_eq!(app.ledger.ids("batch"), [50, 50]);
    };
    messenger.worker(["async"]).concurrency(1).run_until(watch).await.unwrap();
    assert_eq!(app.ledger.ids("row")[..99], Vec::from_iter((0..100).filter(|id| *id != 13)));
    assert_eq!(app.ledger.ids("batch").len(), 3);

    let left = 120 - app.ledger.ids("row").len() as u64;
    messenger.worker(["async"]).limit(left).run().await.unwrap();
    assert_eq!(app.ledger.sorted("row"), range(120));
}

async fn a_pause_holds_for_running_and_later_workers(backend: Backend) {
    let app = App::on(backend);
    let messenger = app.dispatch([Job::new(1)]).await;
    messenger.pause("async").await.unwrap();
    messenger.bus().dispatch(Job::new(0)).via("other").await.unwrap();

    messenger.worker(["async", "other"]).stop_when_empty().run().await.unwrap();
    assert_eq!(app.ledger.ids("done"), [0]);

    let operate = async {
        app.ledger.has(2, "worker").await;
        messenger.resume("async").await.unwrap();
        app.ledger.has(2, "done").await;
        messenger.stop_workers().await.unwrap();
    };
    tokio::join!(messenger.worker(["async"]).run(), operate).0.unwrap();
    assert!(messenger.workers().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_whole_message_is_its_key_to_the_last_digit_and_in_any_order() {
    #[derive(Message, Serialize, Deserialize)]
    #[message(unique)]
    struct Wide(u128, Vec<std::collections::HashMap<u8, u8>>);
    let bus = App::on(Backend::memory()).messenger().await.bus();
    let wide = |id: u128| Wide((1 << 64) + id, vec![(0..50).map(|key| (key, key)).collect()]);

    for (id, is_duplicate) in [(1, false), (2, false), (1, true)] {
        assert_eq!(bus.dispatch(wide(id)).via("async").await.unwrap().was_duplicate(), is_duplicate);
    }
}
