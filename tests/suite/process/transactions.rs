//! Dispatching and handling inside the application's transaction.

use futures_util::future::join_all;
use msgq::sqlx;

use crate::support::*;

on_backends!(sql:
    a_message_exists_if_and_only_if_its_transaction_commits,
    a_transaction_that_cannot_be_joined_is_refused,
    kills_leave_the_counter_exact,
    a_failure_rolls_back_writes_and_dispatches_and_runs_every_handler_again,
    a_redelivery_is_skipped_until_its_id_is_pruned,
    an_unrouted_follow_up_is_stored_by_the_commit,
    a_follow_up_for_another_backend_outlasts_its_outage,
    a_message_from_another_system_gets_its_id_before_it_runs,
    handlers_that_hold_the_whole_pool_keep_their_leases,
);
on_backends!(sql_server: a_transaction_that_the_database_has_ended_is_a_failure);

/// An application whose default connection is the backend, with a counter at zero.
async fn counting(backend: Backend, middleware: &str) -> (App, Sql) {
    let overrides =
        format!("buses: {{ main: {{ middleware: [{middleware}] }} }}, routing: {{ count.{}: async }}", backend.name);
    let (sql, app) = (backend.sql().await, App::with(backend, &overrides));
    app.write(".env", format!("DATABASE_URL={}", app.backend.url()));
    sql.execute("CREATE TABLE counter (total BIGINT NOT NULL); INSERT INTO counter VALUES (0)").await;
    (app, sql)
}

async fn dispatch(app: &App, lines: &str) {
    app.run_with_input(&format!("dispatch count.{}", app.backend.name), lines).await.ok();
}

const TOTAL: &str = "SELECT total FROM counter";

async fn a_message_exists_if_and_only_if_its_transaction_commits(backend: Backend) {
    let (app, sql) = counting(backend, "transaction").await;
    let messenger = app.messenger().await;
    let bus = messenger.bus();

    with_pool!(&sql, pool => {
        // The very first use, with the schema yet to be made and the application's write lock held.
        let mut rolled_back = pool.begin().await.unwrap();
        sqlx::query("UPDATE counter SET total = 1").execute(&mut *rolled_back).await.unwrap();
        bus.dispatch(Job::new(9999)).in_transaction(&mut rolled_back).await.unwrap();
        rolled_back.rollback().await.unwrap();
        assert_eq!(app.counts("async").await, [0, 0, 0]);

        let mut committed = pool.begin().await.unwrap();
        bus.dispatch_all((1..3000).map(Job::new)).in_transaction(&mut committed).await.unwrap();
        bus.dispatch(Job::new(0)).in_transaction(&mut committed).priority(1).await.unwrap();
        assert_eq!(app.counts("async").await, [0, 0, 0]);
        committed.commit().await.unwrap();
    });
    // Nothing is left for the dispatching process to do after the commit.
    drop((bus, messenger));
    app.run("consume async --concurrency 1 --stop-when-empty").await.ok();

    assert_eq!(app.ledger.ids("done"), range(3000));
}

async fn a_transaction_that_cannot_be_joined_is_refused(backend: Backend) {
    let elsewhere = App::on(backend.another());
    elsewhere.run("setup-transports").await.ok();
    let app = App::with(backend, "transports: { other: 'in-memory://' }");
    let (bus, sql) = (app.messenger().await.bus(), elsewhere.backend.sql().await);

    with_pool!(&sql, pool => {
        let (mut tx, at_once) = (pool.begin().await.unwrap(), TransportNamesStamp { transport_names: Vec::new() });
        assert_has!(bus.dispatch(Job::new(1)).in_transaction(&mut tx).await.unwrap_err(), "on another database");
        assert_has!(bus.dispatch(Job::new(1)).via("other").in_transaction(&mut tx).await.unwrap_err(), "cannot join");
        assert_has!(bus.dispatch(Job::new(1)).with(at_once).in_transaction(&mut tx).await.unwrap_err(), "has no route");
        tx.commit().await.unwrap();
    });

    assert_eq!((app.counts("async").await, elsewhere.counts("async").await), ([0; 3], [0; 3]));
}

async fn kills_leave_the_counter_exact(backend: Backend) {
    let (app, sql) = counting(backend.with_lease(1), "doctrine_transaction").await;
    dispatch(&app, &"{}\n".repeat(10_000)).await;

    let mut random = fastrand::Rng::with_seed(3);
    let mut workers: Vec<_> = (0..2).map(|_| app.spawn("consume async")).collect();
    let (mut counts, mut kills) = (random.usize(1..900), workers.len());
    while counts < 10_000 {
        app.ledger.has(counts, "count").await;
        workers.swap_remove(random.usize(..2)).kill().await;
        workers.push(app.spawn("consume async"));
        counts += random.usize(1..900);
        kills += 1;
    }
    join_all(workers.into_iter().map(Process::kill)).await;
    app.finish_backlog().await;
    assert_only_unlucky(&app.failed().await, kills);
    app.run("failed:retry --all --force").await.ok();
    app.finish_backlog().await;

    assert_eq!((sql.number(TOTAL).await, app.failed().await), (10_000, vec![]));
}

async fn a_failure_rolls_back_writes_and_dispatches_and_runs_every_handler_again(backend: Backend) {
    let (app, sql) = counting(backend, "transaction").await;
    dispatch(&app, r#"{"then":"dispatch_and_fail"}"#).await;

    app.run("consume async --limit 1").await.ok();
    assert_eq!((sql.number(TOTAL).await, app.counts("async").await.iter().sum::<u64>()), (0, 1));

    dispatch(&app, r#"{"then":"nest"}"#).await;
    app.finish_backlog().await;
    assert_eq!((sql.number(TOTAL).await, app.ledger.ids("count").len()), (3, 4));
    assert_eq!(app.ledger.sorted("done"), [0, 1]);
}

async fn a_redelivery_is_skipped_until_its_id_is_pruned(backend: Backend) {
    let (app, sql) = counting(backend, "{ doctrine_transaction: [default, 1h] }").await;
    dispatch(&app, "{}").await;
    sql.execute("CREATE TABLE copy AS SELECT queue_name, available_at, headers, body FROM msgq_messages").await;
    let deliver_again = async || {
        sql.execute("INSERT INTO msgq_messages (queue_name, available_at, headers, body) SELECT * FROM copy").await;
        app.finish_backlog().await;
        sql.number(TOTAL).await
    };
    assert_eq!(deliver_again().await, 1);
    assert_eq!(deliver_again().await, 1);

    sql.execute("UPDATE msgq_messages_store SET expires_at = expires_at - 3600000").await;
    let _worker = app.spawn("consume async");
    dispatch(&app, "{}").await;
    let ids = "SELECT count(*) FROM msgq_messages_store WHERE entry_key LIKE 'handled/%'";
    while sql.number(ids).await != 1 || sql.number(TOTAL).await != 2 {}
    assert_eq!(deliver_again().await, 3);
}

async fn an_unrouted_follow_up_is_stored_by_the_commit(backend: Backend) {
    let (app, sql) = counting(backend, "transaction").await;
    dispatch(&app, r#"{"then":"follow_up"}"#).await;

    app.finish_backlog().await;

    assert_eq!((sql.number(TOTAL).await, app.ledger.ids("done"), app.failed().await), (1, vec![7], vec![]));
}

async fn a_message_from_another_system_gets_its_id_before_it_runs(backend: Backend) {
    let (app, sql) = counting(backend, "transaction").await;
    dispatch(&app, "{}").await;
    sql.execute(&format!(r#"UPDATE msgq_messages SET headers = '{{"type":"count.{}"}}'"#, app.backend.name)).await;

    app.run("consume async --limit 1").await.ok();
    assert_eq!(sql.number("SELECT count(*) FROM msgq_messages WHERE headers LIKE '%msgq%'").await, 1);
    app.finish_backlog().await;

    assert_eq!(sql.number(TOTAL).await, 1);
}

async fn handlers_that_hold_the_whole_pool_keep_their_leases(backend: Backend) {
    let (app, _) = counting(backend.with_lease(RENEWABLE_LEASE), "doctrine_transaction").await;
    let sql = Sql::connect(app.backend.url(), 1).await;
    let builder = with_pool!(&sql, pool => app.builder().connection("default", pool.clone()));
    let messenger = builder.build().await.unwrap();
    dispatch(&app, r#"{"then":"wait"}"#).await;

    let watch = async {
        app.ledger.has(1, "count").await;
        let rival = app.run(&format!("consume async --time-limit {TAKEOVER_MILLIS}ms")).await.ok();
        assert_has!(rival.stderr, "handled=0 failed=0");
        assert!(!rival.stderr.contains("recovering"), "{}", rival.stderr);
        app.ledger.open_gate();
    };
    messenger.worker(["async"]).run_until(watch).await.unwrap();

    assert_eq!((sql.number(TOTAL).await, app.ledger.ids("count").len()), (1, 1));
}

#[tokio::test]
async fn a_handler_that_needs_a_transaction_stops_a_worker_that_has_none() {
    let app = App::with(Backend::memory(), "routing: { count.sqlite: async }");

    assert_has!(app.run("consume async").await.fails(2), "handler `count`", "list `doctrine_transaction`");
}

#[tokio::test]
async fn a_test_needs_no_database_for_the_middleware_or_for_a_dispatch() {
    let yaml = "{ buses: { main: { middleware: [doctrine_transaction] } }, transports: { async: 'doctrine://default' }, routing: { Job: async } }";
    let (folder, sql) = (App::with_file(""), sqlx::SqlitePool::connect("sqlite::memory:").await.unwrap());
    let app = TestMessenger::builder().config_text(yaml).provide(folder.ledger.clone()).build().await.unwrap();

    app.bus().dispatch(Job::new(1)).in_transaction(&mut sql.begin().await.unwrap()).await.unwrap();
    app.drain().await.unwrap();

    assert_eq!(folder.ledger.ids("done"), [1]);
}

#[tokio::test]
async fn a_handlers_transaction_can_be_made_by_hand() {
    let pool = sqlx::SqlitePool::connect("sqlite::memory:").await.unwrap();
    let mut tx = msgq::Transaction::<sqlx::Sqlite>::new(pool.begin().await.unwrap());
    let mut twin = tx.clone();

    let mut connection = tx.connection().unwrap();
    sqlx::query("CREATE TABLE seen AS SELECT 7").execute(&mut *connection).await.unwrap();
    assert_has!(twin.connection().err().unwrap(), "another handler holds");
    drop(connection);

    let seen = sqlx::query_scalar::<_, i64>("SELECT * FROM seen").fetch_one(&mut *twin.connection().unwrap()).await;
    assert_eq!(seen.unwrap(), 7);
}

async fn a_follow_up_for_another_backend_outlasts_its_outage(backend: Backend) {
    let (app, sql) = counting(backend, "transaction").await;
    let yaml = std::fs::read_to_string(app.folder().join("messenger.yaml")).unwrap();
    app.write("messenger.yaml", yaml.replace(&app.backend.dsn("other"), "sqlite://away/other.db"));
    app.write("away", "a file where its folder should be");
    dispatch(&app, r#"{"then":"follow_up_elsewhere"}"#).await;
    app.run("consume async --stop-when-empty").await.ok();

    std::fs::remove_file(app.folder().join("away")).unwrap();
    assert_eq!(app.json("failed:retry --all --force").await, json!({ "retried": 1 }));
    app.run("consume async other --stop-when-empty").await.ok();

    assert_eq!((sql.number(TOTAL).await, app.ledger.ids("done")), (1, vec![8]));
}

async fn a_transaction_that_the_database_has_ended_is_a_failure(backend: Backend) {
    let (app, sql) = counting(backend, "transaction").await;
    dispatch(&app, r#"{"then":"roll_back"}"#).await;

    app.finish_backlog().await;

    assert_eq!((sql.number(TOTAL).await, app.ledger.ids("count").len(), app.ledger.ids("done")), (1, 2, vec![9]));
}

#[tokio::test]
async fn a_database_in_memory_is_not_a_file_that_is_yet_to_be_made() {
    let (app, pool) = (App::on(Backend::sqlite()), sqlx::SqlitePool::connect("sqlite::memory:").await.unwrap());
    let (bus, mut tx) = (app.messenger().await.bus(), pool.begin().await.unwrap());

    assert_has!(bus.dispatch(Job::new(1)).in_transaction(&mut tx).await.unwrap_err(), "on another database");
}

#[tokio::test]
async fn two_buses_cannot_disagree_on_how_long_ids_are_kept() {
    let bus = |time| format!("{{ middleware: [doctrine_transaction: [default, {time}]] }}");
    let app = App::with_file(format!("{{ default_bus: a, buses: {{ a: {}, b: {} }} }}", bus("1h"), bus("30d")));
    app.write(".env", "DATABASE_URL=sqlite://app.db");

    assert_has!(app.run("debug").await.fails(2), "give both the same");
}
