//! The scheduled queue, and what happens when one of two backends is away.

use std::time::SystemTime;

use crate::support::*;

on_backends!(all: delayed_messages_wait_in_the_outbox_and_keep_their_id);
on_backends!(classic:
    a_transaction_reaches_the_broker_only_by_its_commit,
    an_outage_spends_nothing_and_a_refused_message_is_parked,
    nothing_is_acknowledged_until_its_failure_is_stored,
);
on_backends!(redis: a_transport_that_is_away_holds_up_no_other_in_its_outbox);

fn with_outbox(backend: Backend, database: &Backend) -> App {
    App::with(backend, &format!("transports: {{ async: {{ outbox: later }}, later: '{}' }}", database.dsn("later")))
}

async fn delayed_messages_wait_in_the_outbox_and_keep_their_id(backend: Backend) {
    let database = Backend::sqlite();
    let app = with_outbox(backend, &database);
    let (messenger, due) = (app.dispatch([Job::new(0)]).await, SystemTime::now() + millis(300));
    let sent = messenger.bus().dispatch(Job::new(1)).at(due).destination("north").await.unwrap();
    messenger.bus().dispatch_all((2..2000).map(Job::new)).at(due).await.unwrap();
    assert_eq!(app.counts("later").await.iter().sum::<u64>(), 1999);

    let second_relay = messenger.worker(["later"]).run_until(app.ledger.has(2000, "done"));
    messenger.worker(["async"]).run_until(second_relay).await.unwrap();

    assert_eq!((app.ledger.sorted("start"), app.counts("later").await), (range(2000), [0; 3]));
    assert!(app.ledger.entries("start").iter().all(|start| start.id == 0 || start.at >= due));
    assert!(
        app.ledger.envelopes("done").iter().any(|done| done.id() == sent.id() && done.destination() == Some("north"))
    );
}

async fn a_transaction_reaches_the_broker_only_by_its_commit(backend: Backend) {
    let database = Backend::mysql();
    let (app, Sql::Mysql(pool)) = (with_outbox(backend, &database), database.sql().await) else { panic!() };
    let bus = app.messenger().await.bus();
    let (mut rolled_back, mut committed) = (pool.begin().await.unwrap(), pool.begin().await.unwrap());
    bus.dispatch(Job::new(0)).in_transaction(&mut rolled_back).await.unwrap();
    bus.dispatch(Job::new(1)).in_transaction(&mut committed).await.unwrap();
    assert_has!(
        bus.dispatch(Job::new(2)).via("other").in_transaction(&mut committed).await.unwrap_err(),
        "give it an `outbox`"
    );

    app.run("consume later --stop-when-empty").await.ok();
    assert_eq!(app.counts("async").await[0], 0);
    rolled_back.rollback().await.unwrap();
    committed.commit().await.unwrap();
    app.run("consume later --stop-when-empty").await.ok();
    assert_eq!((app.counts("async").await[0], app.ledger.ids("start")), (1, vec![]));

    app.run("consume async --stop-when-empty").await.ok();
    assert_eq!(app.ledger.ids("done"), [1]);
}

async fn an_outage_spends_nothing_and_a_refused_message_is_parked(backend: Backend) {
    let (database, (backend, proxy)) = (Backend::postgres(), backend.behind_proxy().await);
    let app = with_outbox(backend, &database);
    let bus = app.messenger().await.bus();
    proxy.set(Network::Down);
    bus.dispatch(Job::new(999)).with(AmqpStamp::new("x".repeat(300))).delay(millis(1)).await.unwrap();
    bus.dispatch_all((0..999).map(Job::new)).delay(millis(1)).await.unwrap();

    let worker = app.spawn("consume async");
    app.ledger.until(|| worker.stderr().matches("cannot relay").count() > 4).await;
    while app.json("stats later").await["transports"]["later"]["oldest_age_ms"].as_u64() < Some(100) {}
    proxy.set(Network::Up);
    app.ledger.has(999, "done").await;
    while app.failed().await.is_empty() {}

    let [failed] = &app.failed().await[..] else { panic!("expected one record") };
    assert_has!(failed["error"], "cannot relay", "255 bytes");
    assert_eq!((&failed["transport"], app.ledger.sorted("start")), (&json!("async"), range(999)));
    assert_eq!(app.ledger.ids("parked").len(), 1);
}

async fn nothing_is_acknowledged_until_its_failure_is_stored(backend: Backend) {
    let (database, proxy) = Backend::postgres().behind_proxy().await;
    let app = App::with(backend, &format!("failure_transport: failed, transports: {{ failed: '{}' }}", database.url()));
    proxy.set(Network::Down);
    app.dispatch([Job::doing(0, Act::Refuse), Job::new(1)]).await;

    let first = app.spawn("consume async");
    app.ledger.until(|| first.stderr().contains("stays claimed") && app.ledger.ids("done") == [1]).await;
    first.kill().await;
    let second = app.spawn("consume async");
    app.ledger.until(|| second.stderr().contains("stays claimed")).await;
    proxy.set(Network::Up);
    while app.failed().await.is_empty() {}

    second.terminate().await.ok();
    assert_eq!((app.failed().await.len(), app.counts("async").await[0]), (1, 0));
}

async fn a_transport_that_is_away_holds_up_no_other_in_its_outbox(backend: Backend) {
    let (database, (backend, proxy)) = (Backend::sqlite(), backend.behind_proxy().await);
    let [later, other] = ["later", "other"].map(|queue| database.dsn(queue));
    let transports =
        format!("async: {{ outbox: later }}, other: {{ dsn: '{other}', outbox: later }}, later: '{later}'");
    let app = App::with(backend, &format!("store: ~, transports: {{ {transports} }}"));
    let bus = app.messenger().await.bus();
    proxy.set(Network::Down);
    bus.dispatch_all((1..3000).map(Job::new)).delay(millis(1)).await.unwrap();
    bus.dispatch(Job::new(0)).via("other").delay(millis(1)).await.unwrap();

    let _worker = app.spawn("consume async other");
    app.ledger.has(1, "done").await;
    proxy.set(Network::Up);
    app.ledger.has(3000, "done").await;

    assert_eq!(app.ledger.sorted("done"), range(3000));
}
