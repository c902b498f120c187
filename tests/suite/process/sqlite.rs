//! What is particular to SQLite.

use futures_util::future::join_all;
use msgq::sqlx::{self, Connection, Executor, SqliteConnection};

use crate::support::*;

async fn connect(app: &App) -> SqliteConnection {
    SqliteConnection::connect(app.backend.url()).await.unwrap()
}

#[tokio::test]
async fn a_write_lock_held_for_two_leases_fails_no_caller_and_repeats_nothing() {
    // A call waits about as long as its transport's lease, so the callers get the usual one.
    let backend = Backend::sqlite();
    let patient = format!("transports: {{ patient: '{}' }}", backend.dsn("async"));
    let app = App::with(backend.with_lease(RENEWABLE_LEASE), &patient);
    app.dispatch((0..8).map(|id| Job::doing(id, Act::Wait))).await;
    let workers: Vec<_> = (0..4).map(|_| app.spawn("consume async")).collect();
    app.ledger.has(8, "start").await;

    let lock = app.backend.lock().await;
    let lines =
        |producer: u64| (0..500).map(|id| format!("{{\"id\":{}}}\n", 8 + producer * 500 + id)).collect::<String>();
    let producers = join_all((0..4).map(|producer| app.run_with_input("dispatch Job --via patient", lines(producer))));
    let (producers, ()) = tokio::join!(producers, async {
        tokio::time::sleep(seconds(2 * RENEWABLE_LEASE)).await;
        lock.close().await.unwrap();
    });
    app.ledger.has(2000, "done").await;
    app.ledger.open_gate();
    app.ledger.has(2008, "done").await;

    for finished in producers.into_iter().chain(join_all(workers.into_iter().map(Process::terminate)).await) {
        finished.ok();
    }
    assert_eq!(app.ledger.sorted("start"), range(2008));
}

#[tokio::test]
async fn a_worker_that_cannot_write_still_obeys_a_signal() {
    let app = App::on(Backend::sqlite());
    app.dispatch([Job::new(1)]).await;
    let _lock = app.backend.lock().await;
    let worker = app.spawn("consume async --grace 1h");
    app.ledger.has(1, "worker").await;

    worker.terminate().await.ok();

    assert!(app.ledger.ids("start").is_empty());
}

#[tokio::test]
async fn a_stalled_transport_holds_up_no_other() {
    let app = App::with(Backend::sqlite(), "transports: { other: 'in-memory://' }");
    let messenger = app.dispatch([Job::new(1000), Job::new(1001)]).await;
    let sql = app.backend.sql().await;
    sql.execute("UPDATE msgq_messages SET available_at = available_at + 1500 WHERE id = 2").await;

    let watch = async {
        // The worker is idle when its first transport stalls, with a message about to fall due.
        app.ledger.has(1, "done").await;
        while sql.number("SELECT count(*) FROM msgq_messages").await > 1 {}
        let lock = app.backend.lock().await;
        tokio::time::sleep(millis(1600)).await;
        messenger.bus().dispatch_all((0..99).map(Job::new)).via("other").await.unwrap();
        app.ledger.has(100, "done").await;
        lock.close().await.unwrap();
        app.ledger.has(101, "done").await;
    };
    messenger.worker(["async", "other"]).run_until(watch).await.unwrap();

    assert_eq!(app.ledger.ids("done").last(), Some(&1001));
}

#[tokio::test]
async fn a_message_stays_claimed_until_its_failure_record_is_stored() {
    let failures = Backend::sqlite();
    let app = App::with(
        Backend::sqlite(),
        &format!("failure_transport: failed, transports: {{ failed: '{}' }}", failures.url()),
    );
    app.run("setup-transports").await.ok();
    let lock = failures.lock().await;
    app.dispatch([Job::doing(0, Act::Refuse), Job::new(1)]).await;

    let worker = app.spawn("consume async --stop-when-empty");
    while app.counts("async").await != [0, 0, 1] {}
    lock.close().await.unwrap();
    worker.finish().await.ok();

    assert_eq!((app.failed().await.len(), app.ledger.sorted("start")), (1, vec![0, 1]));
}

#[tokio::test]
async fn rows_damaged_by_hand_are_parked() {
    let app = App::on(Backend::sqlite());
    app.dispatch((0..4).map(Job::new)).await;
    let damage = r#"UPDATE msgq_messages SET headers = 'not json' WHERE id = 1;
        UPDATE msgq_messages SET headers = '{"type":"Job","msgq":"{"}' WHERE id = 2;
        UPDATE msgq_messages SET headers = '{"type":"Job"}', body = '{"id":22}' WHERE id = 3"#;
    connect(&app).await.execute(damage).await.unwrap();

    app.run("consume async --concurrency 1 --stop-when-empty").await.ok();

    assert_eq!((app.ledger.ids("done"), app.failed().await.len()), (vec![22, 3], 2));
    let headers = sqlx::query_scalar::<_, String>("SELECT group_concat(headers) FROM msgq_messages");
    assert_has!(headers.fetch_one(&mut connect(&app).await).await.unwrap(), "not json", r#""msgq-unreadable":"{""#);
}

#[tokio::test]
async fn the_file_is_in_wal_mode_and_a_newer_schema_is_refused() {
    let app = App::on(Backend::sqlite());
    app.run("setup-transports").await.ok();
    let mut connection = connect(&app).await;
    assert_eq!(sqlx::query_scalar::<_, String>("PRAGMA journal_mode").fetch_one(&mut connection).await.unwrap(), "wal");

    connection.execute("INSERT INTO msgq_messages_version VALUES (2)").await.unwrap();

    assert_has!(app.run("consume async").await.fails(2), "schema version 2");
}

#[tokio::test]
async fn a_file_that_is_no_database_is_named() {
    let app = App::with_file("{ transports: { async: 'sqlite://notes.txt' }, routing: { Job: async } }");
    app.write("notes.txt", "not a database, and long enough to hold a header".repeat(20));

    assert_has!(app.run("consume async").await.fails(2), "notes.txt", "not a database");
}
