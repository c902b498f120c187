//! Notifications, open transactions and PgBouncer.

use futures_util::future::try_join_all;
use msgq::sqlx::postgres::{PgConnectOptions, PgListener};
use msgq::sqlx::{ConnectOptions, Executor};

use crate::support::*;

on_backends!(postgres:
    a_notification_wakes_a_worker_and_polling_covers_for_a_lost_one,
    a_batch_sends_one_notification_or_none,
    no_transaction_stays_open_while_a_handler_runs,
    a_vacuum_of_the_empty_table_misleads_no_plan,
    a_message_that_is_due_before_a_running_drain_is_not_left_for_its_end,
    lint_warns_of_commits_that_are_not_durable,
    tables_that_are_there_already_are_not_logged,
    pgbouncer_works_in_each_mode_that_keeps_prepared_statements,
    pgbouncer_without_prepared_statements_is_named,
);

const LISTENERS: &str = "FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN%'";

async fn a_notification_wakes_a_worker_and_polling_covers_for_a_lost_one(backend: Backend) {
    // With these, nothing but a notification wakes the first worker within the test's patience.
    let (sql, app) = (backend.sql().await, App::on(backend.with_lease(3600)));
    let bus = app.dispatch([Job::new(0)]).await.bus();
    let sleeper = app.spawn("consume async --sleep 1h");
    app.ledger.has(1, "done").await;
    while sql.number(&format!("SELECT count(*) {LISTENERS} AND state = 'idle'")).await == 0 {}
    bus.dispatch(Job::new(1)).await.unwrap();
    app.ledger.has(2, "done").await;
    sleeper.terminate().await.ok();

    let _poller = app.spawn("consume async");
    app.ledger.has(2, "worker").await;
    while sql.number(&format!("SELECT count(pg_terminate_backend(pid)) {LISTENERS}")).await == 0 {}
    bus.dispatch(Job::new(2)).await.unwrap();
    app.ledger.has(3, "done").await;
}

async fn a_batch_sends_one_notification_or_none(backend: Backend) {
    let (sql, mut listener) = (backend.sql().await, PgListener::connect(backend.url()).await.unwrap());
    listener.listen("msgq_messages").await.unwrap();
    let app = App::with(backend, "transports: { other: { options: { use_notify: false } } }");
    let bus = app.messenger().await.bus();

    try_join_all((0..100).map(|id| bus.dispatch(Job::new(id)).via("async").via("other").into_future())).await.unwrap();
    sql.execute("NOTIFY msgq_messages, 'end'").await;

    let mut count = 0;
    while let payload = listener.recv().await.unwrap().payload()
        && payload != "end"
    {
        assert_eq!(payload, "async");
        count += 1;
    }
    let commits = sql.number("SELECT count(DISTINCT xmin::text) FROM msgq_messages WHERE queue_name = 'async'").await;
    assert!(count == commits && commits < 100, "{count} notifications for {commits} commits");
}

async fn no_transaction_stays_open_while_a_handler_runs(backend: Backend) {
    let (sql, app) = (backend.sql().await, App::on(backend));
    let messenger = app.dispatch([Job::doing(0, Act::Wait)]).await;
    let open = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND xact_start IS NOT NULL AND pid <> pg_backend_pid()";

    let watch = async {
        app.ledger.has(1, "start").await;
        while sql.number(open).await > 0 {}
        assert!(app.ledger.ids("done").is_empty());
        app.ledger.open_gate();
    };
    messenger.worker(["async"]).run_until(watch).await.unwrap();
}

/// How many pages of the table and its indexes a real worker touches for each message of a new backlog.
async fn pages_for_each_message(app: &App, sql: &Sql, count: u64) -> i64 {
    // A session reports its counts as it ends, at the latest.
    let pages = async || {
        while sql
            .number(
                "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()",
            )
            .await
            > 0
        {}
        sql.number("SELECT heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read FROM pg_statio_user_tables WHERE relname = 'msgq_messages'").await
    };
    app.run_with_input("dispatch Job", "{\"id\":1}\n".repeat(count as usize)).await.ok();
    let before = pages().await;
    app.run(&format!("consume async --limit {count}")).await.ok();
    (pages().await - before) / count.cast_signed()
}

async fn a_vacuum_of_the_empty_table_misleads_no_plan(backend: Backend) {
    let (sql, app) = (Sql::connect(backend.url(), 1).await, App::on(backend));
    pages_for_each_message(&app, &sql, 1000).await;

    // Under traffic, a vacuum does not get the lock to shorten the table either.
    sql.execute("VACUUM (ANALYZE, TRUNCATE off) msgq_messages").await;

    let pages = pages_for_each_message(&app, &sql, 10_000).await;
    assert!((1..30).contains(&pages), "{pages} pages for each message");
}

async fn a_message_that_is_due_before_a_running_drain_is_not_left_for_its_end(backend: Backend) {
    let app = App::on(backend);
    let messenger = app.dispatch((1..10_000).map(|id| Job::doing(id, Act::Sleep(20)))).await;

    // With one slot, the backlog would outlast the test's patience.
    let overtake = async {
        app.ledger.has(20, "done").await;
        messenger.bus().dispatch(Job::new(0)).at(std::time::UNIX_EPOCH).await.unwrap();
        app.ledger.until(|| app.ledger.ids("done").contains(&0)).await;
    };
    messenger.worker(["async"]).concurrency(1).run_until(overtake).await.unwrap();
}

async fn lint_warns_of_commits_that_are_not_durable(backend: Backend) {
    let app = App::with(backend, "transports: { other: { options: { options: '-c synchronous_commit=off' } } }");

    assert_has!(app.run("lint --connect").await.stdout, "`other`: synchronous_commit is off");
}

async fn tables_that_are_there_already_are_not_logged(backend: Backend) {
    let (sql, app) = (backend.sql().await, App::on(backend));
    app.run("setup-transports").await.ok();
    sql.execute("DROP TABLE msgq_messages_store").await;

    let log = app.run("setup-transports").await.ok().stderr;

    assert_eq!(sql.number("SELECT count(*) FROM msgq_messages_store").await, 0);
    assert!(!log.contains("already exists"), "{log}");
}

/// Starts a private PgBouncer in front of the backend.
async fn behind_pgbouncer(backend: Backend, mode: &str) -> (App, Process) {
    let port = free_port();
    let (host, server_port) = backend.address().split_once(':').unwrap();
    let login = backend.url().split(['/', '@']).nth(2).unwrap().replace(':', " password=");
    let settings = format!(
        "[databases]\n* = host={host} port={server_port} user={login}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
         unix_socket_dir =\nauth_type = any\npool_mode = {mode}\n"
    );
    let app = App::on(backend.through(port));
    app.write("pgbouncer.ini", settings);
    // It refuses to run as root.
    let is_root = std::os::unix::fs::MetadataExt::uid(&app.folder().metadata().unwrap()) == 0;
    let mut command =
        app.command("pgbouncer", if is_root { &["-u", "nobody", "pgbouncer.ini"] } else { &["pgbouncer.ini"] });
    command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
    let pgbouncer = Process::spawn(command);
    app.ledger.until(|| pgbouncer.stderr().contains("process up")).await;
    (app, pgbouncer)
}

/// From 1.21 on.
fn pgbouncer_can_track_statements() -> bool {
    let version = std::process::Command::new("sh").args(["-c", "PATH=$PATH:/usr/sbin pgbouncer -V"]).output().unwrap();
    String::from_utf8_lossy(&version.stdout).split('.').nth(1).unwrap().parse::<u32>().unwrap() >= 21
}

async fn pgbouncer_works_in_each_mode_that_keeps_prepared_statements(backend: Backend) {
    let tracking =
        pgbouncer_can_track_statements().then(|| (backend.another(), "transaction\nmax_prepared_statements = 200"));
    for (backend, mode) in tracking.into_iter().chain([(backend, "session")]) {
        let (app, _pgbouncer) = behind_pgbouncer(backend, mode).await;

        drain(&app.dispatch((0..500).map(|id| Job::doing(id, Act::Fail(1)))).await).await;

        assert_eq!(app.ledger.sorted("done"), range(500));
    }
}

async fn open_two_server_connections(url: &str) {
    let options = url.parse::<PgConnectOptions>().unwrap().extra_float_digits(None);
    let mut clients = [options.connect().await.unwrap(), options.connect().await.unwrap()];
    for step in ["BEGIN", "COMMIT"] {
        for client in &mut clients {
            client.execute(step).await.unwrap();
        }
    }
}

async fn pgbouncer_without_prepared_statements_is_named(backend: Backend) {
    let untracked = if pgbouncer_can_track_statements() { "max_prepared_statements = 0" } else { "" };
    // Two server connections in rotation suit two clients that take strict turns.
    let rotating = "server_round_robin = 1\ndefault_pool_size = 2";
    for (backend, pool) in [(backend.another(), rotating), (backend, "")] {
        let sql = backend.sql().await;
        let (app, _pgbouncer) = behind_pgbouncer(backend, &format!("transaction\n{untracked}\n{pool}")).await;
        open_two_server_connections(app.backend.url()).await;

        for command in [r#"dispatch Job {"id":1}"#, "consume async"] {
            assert_has!(app.run(command).await.fails(2), "`max_prepared_statements`");
        }
        assert_eq!(sql.number("SELECT count(to_regclass('msgq_messages'))").await, 0);
    }
}
