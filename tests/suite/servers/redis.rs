//! What is particular to Redis.

use futures_util::future::join_all;

use crate::support::redis_node::{Node, query};
use crate::support::*;

on_backends!(redis:
    a_pending_entry_that_is_deleted_by_hand_is_reported,
    a_fast_drain_removes_all_but_the_entries_that_still_run,
    workers_with_one_consumer_name_repeat_nothing_and_are_cleaned_up,
    a_delayed_message_is_never_in_flight_and_runs_once,
    entries_from_other_systems_are_handled_or_parked,
    a_stream_with_another_group_is_not_emptied,
    a_retry_is_only_for_its_own_group,
    each_group_has_its_own_failures,
    a_list_of_hosts_is_used,
    a_full_server_is_drained,
    work_resumes_after_a_restart_and_a_deleted_stream,
    sentinel_failover_is_followed,
    a_cluster_runs_queues_retries_ticks_and_replies,
);

fn stream(app: &App) -> String {
    format!("{}.async", app.backend.prefix)
}

async fn a_pending_entry_that_is_deleted_by_hand_is_reported(backend: Backend) {
    let app = App::with_short_lease(backend);
    app.dispatch((0..2).map(|id| Job::doing(id, Act::Wait))).await;
    let worker = app.spawn("consume async");
    app.ledger.has(2, "start").await;
    worker.kill().await;
    app.dispatch((2..3000).map(Job::new)).await;

    let script = "redis.call('XDEL', KEYS[1], redis.call('XRANGE', KEYS[1], '-', '+', 'COUNT', 1)[1][1])";
    query::<()>(app.backend.url(), &["EVAL", script, "1", &stream(&app)]).await.unwrap();
    app.ledger.open_gate();

    assert_has!(app.run("consume async --stop-when-empty").await.ok().stderr, "deleted from the stream");
    assert_eq!(app.ledger.sorted("done"), range(3000)[1..]);
    let trimmed = App::with_file("transports: { async: 'redis://localhost?stream_max_entries=100' }");
    assert_has!(trimmed.builder().build().await.unwrap_err(), "would drop messages");
}

async fn a_fast_drain_removes_all_but_the_entries_that_still_run(backend: Backend) {
    let (app, slow) = (App::on(backend), [4000, 4700]);
    let job = |id| Job::doing(id, if slow.contains(&id) { Act::Wait } else { Act::Succeed });
    let (messenger, stream) = (app.dispatch((0..6000).map(job)).await, stream(&app));

    let watch = async {
        app.ledger.has(5998, "done").await;
        while query::<u64>(app.backend.url(), &["XLEN", &stream]).await.unwrap() > 2 {}
        let left: redis::Value = query(app.backend.url(), &["XRANGE", &stream, "-", "+"]).await.unwrap();
        assert_has!(format!("{left:?}"), ":4000,", ":4700,");
        app.ledger.open_gate();
    };
    messenger.worker(["async"]).run_until(watch).await.unwrap();
}

async fn workers_with_one_consumer_name_repeat_nothing_and_are_cleaned_up(backend: Backend) {
    let app = App::with(backend.with_lease(RENEWABLE_LEASE), "transports: { async: { options: { consumer: same } } }");
    app.dispatch((0..200).map(|id| Job::doing(id, Act::Sleep(50)))).await;

    join_all((0..4).map(|_| app.run("consume async --stop-when-empty")))
        .await
        .into_iter()
        .for_each(|finished| _ = finished.ok());

    assert_eq!(app.ledger.sorted("start"), range(200));
    let _next = app.spawn("consume async");
    while query::<Vec<redis::Value>>(app.backend.url(), &["XINFO", "CONSUMERS", &stream(&app), "symfony"])
        .await
        .unwrap()
        .len()
        > 1
    {}
}

async fn a_delayed_message_is_never_in_flight_and_runs_once(backend: Backend) {
    let app = App::with_renewable_lease(backend);
    let mut workers: Vec<_> = (0..3).map(|_| app.spawn("consume async")).collect();
    app.ledger.has(3, "worker").await;
    let bus = app.messenger().await.bus();
    bus.dispatch(Job::new(0)).delay(millis(TAKEOVER_MILLIS)).await.unwrap();

    workers.remove(0).kill().await;
    workers.push(app.spawn("consume async"));
    assert_eq!(app.counts("async").await, [0, 1, 0]);
    app.ledger.has(1, "done").await;
    app.finish_backlog().await;

    assert_eq!(app.ledger.ids("start"), [0]);
}

async fn entries_from_other_systems_are_handled_or_parked(backend: Backend) {
    let app = App::on(backend);
    let symfony = r#"{"body":"{\"id\":1}","headers":{"type":"Job","try":2}}"#;
    let native_php = r#"{"body":"O:36:\\\"Symfony\\\\Component","headers":[]}"#;
    for [field, value] in [["message", symfony], ["message", "not json"], ["other", "field"], ["message", native_php]] {
        query::<()>(app.backend.url(), &["XADD", &stream(&app), "*", field, value]).await.unwrap();
    }

    app.run("consume async --concurrency 1 --stop-when-empty").await.ok();

    let failed = app.failed().await;
    assert_eq!(
        (app.ledger.ids("done"), &failed[0]["body"], &failed[1]["body"]),
        (vec![1], &json!("not json"), &json!("other\nfield"))
    );
    assert_has!(failed[2]["error"], "`serializer: messenger.transport.symfony_serializer`");
}

async fn a_stream_with_another_group_is_not_emptied(backend: Backend) {
    let app = App::on(backend);
    app.dispatch([Job::new(1)]).await;
    query::<()>(app.backend.url(), &["XGROUP", "CREATE", &stream(&app), "audit", "0"]).await.unwrap();
    assert_has!(app.run("consume async").await.fails(2), "delete_after_ack=false");

    let yaml = format!(
        "transports: {{ async: '{}&delete_after_ack=false', zero: '{}/0' }}",
        app.backend.dsn("async"),
        app.backend.url()
    );
    app.write("messenger.yaml", yaml);
    app.run("consume async --stop-when-empty").await.ok();

    assert_eq!((app.ledger.ids("done"), query(app.backend.url(), &["XLEN", &stream(&app)]).await), (vec![1], Ok(1)));
    assert_has!(app.run("lint --connect").await.stdout, "`zero`: the DSN's path names the stream, not a database");
}

/// Dispatches until one is accepted, and waits for it.
async fn round_trip(app: &App, bus: &Bus, id: u64) {
    while bus.dispatch(Job::new(id)).await.is_err() {
        tokio::time::sleep(millis(50)).await;
    }
    app.ledger.until(|| app.ledger.ids("done").contains(&id)).await;
}

async fn work_resumes_after_a_restart_and_a_deleted_stream(_: Backend) {
    let mut node = Node::start("appendonly yes\nappendfsync always", &[]).await;
    let app = App::on(Backend::on_redis(&node.url(), ""));
    let (bus, _worker) = (app.messenger().await.bus(), app.spawn("consume async"));
    round_trip(&app, &bus, 0).await;

    bus.dispatch(Job::new(1)).delay(millis(1000)).await.unwrap();
    node.restart().await;
    app.ledger.until(|| app.ledger.ids("done").contains(&1)).await;

    query::<()>(&node.url(), &["DEL", &stream(&app)]).await.unwrap();
    round_trip(&app, &bus, 2).await;
}

async fn sentinel_failover_is_followed(_: Backend) {
    let mut master = Node::start("repl-diskless-sync-delay 0", &[]).await;
    let replica = Node::start(&format!("replicaof 127.0.0.1 {}", master.port), &[]).await;
    replica.until(&["INFO", "replication"], "master_link_status:up").await;
    let settings =
        format!("sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1000", master.port);
    let sentinel = Node::start(&settings, &["--sentinel"]).await;
    sentinel.until(&["SENTINEL", "replicas", "main"], r#""ok""#).await;
    let app = App::on(Backend::on_redis(&sentinel.url(), "&sentinel_master=main"));
    let (bus, _worker) = (app.messenger().await.bus(), app.spawn("consume async"));
    round_trip(&app, &bus, 0).await;

    master.kill().await;

    round_trip(&app, &bus, 1).await;
}

async fn a_cluster_runs_queues_retries_ticks_and_replies(_: Backend) {
    let nodes = join_all(
        (0..3).map(async |_| Node::start(&format!("cluster-enabled yes\ncluster-port {}", free_port()), &[]).await),
    )
    .await;
    let addresses: Vec<_> = nodes.iter().map(|node| format!("127.0.0.1:{}", node.port)).collect();
    let bus_port = async |node: &Node| {
        query::<Vec<String>>(&node.url(), &["CONFIG", "GET", "cluster-port"]).await.unwrap().remove(1)
    };
    for (node, slots) in nodes.iter().zip([["0", "5000"], ["5001", "11000"], ["11001", "16383"]]) {
        query::<()>(&node.url(), &["CLUSTER", "ADDSLOTSRANGE", slots[0], slots[1]]).await.unwrap();
        query::<()>(&nodes[0].url(), &["CLUSTER", "MEET", "127.0.0.1", &node.port.to_string(), &bus_port(node).await])
            .await
            .unwrap();
    }
    join_all(nodes.iter().map(|node| node.until(&["CLUSTER", "INFO"], "cluster_state:ok"))).await;
    let url = format!("redis://{}", addresses.join(",redis://"));
    let app = App::with(Backend::on_redis(&url, ""), "failure_transport: other");
    let _worker = app.spawn("consume async scheduler_seconds");

    let bus =
        app.dispatch((0..100).map(|id| Job::doing(id, if id == 99 { Act::Refuse } else { Act::Fail(1) }))).await.bus();
    bus.dispatch(Job::new(99)).priority(5).await.unwrap();

    assert_eq!(bus.ask(Add::to(1)).via("async").await.unwrap(), 1001);
    tokio::join!(app.ledger.has(100, "done"), app.ledger.has(1, "tick"));
    while app.failed().await.len() != 1 {}
    assert_eq!(app.ledger.sorted("done"), range(100));
}

/// `async` and `other` are two groups on one stream.
fn with_two_groups(backend: Backend) -> App {
    let dsn = |group| format!("'{}&delete_after_ack=false&group={group}'", backend.dsn("async"));
    let overrides = format!("transports: {{ async: {}, other: {} }}", dsn("a"), dsn("b"));
    App::with(backend, &overrides)
}

async fn each_group_has_its_own_failures(backend: Backend) {
    let app = with_two_groups(backend);
    drain(&app.dispatch([Job::doing(1, Act::Refuse)]).await).await;
    app.run("consume other --stop-when-empty").await.ok();

    assert_eq!(app.json("failed:remove --all --force --transport async_failed").await, json!({ "removed": 1 }));

    assert_eq!(Vec::from_iter(app.failed().await.iter().map(|failed| &failed["transport"])), ["other"]);
}

async fn a_list_of_hosts_is_used(backend: Backend) {
    let (backend, proxy) = backend.behind_proxy().await;
    let (dsn, host) = (format!("redis://?stream={}.async", backend.prefix), backend.address());

    for transport in [format!("'{dsn}&host[]={host}'"), format!("{{ dsn: '{dsn}', options: {{ host: ['{host}'] }} }}")]
    {
        let app = App::with_file(format!("{{ transports: {{ async: {transport} }}, routing: {{ Job: async }} }}"));
        app.dispatch([Job::new(1)]).await;
    }

    assert_eq!(proxy.connections(), 2);
}

async fn a_retry_is_only_for_its_own_group(backend: Backend) {
    let app = with_two_groups(backend);
    drain(&app.dispatch([Job::doing(1, Act::Fail(2))]).await).await;

    app.run("consume other --stop-when-empty").await.ok();

    assert_eq!((app.ledger.ids("start").len(), app.ledger.ids("done")), (6, vec![1, 1]));
}

async fn a_full_server_is_drained(_: Backend) {
    let node = Node::start("", &[]).await;
    let app = App::on(Backend::on_redis(&node.url(), ""));
    drain(&app.messenger().await).await;
    let messenger = app.dispatch((0..50).map(|id| Job::doing(id, Act::Fail(1)))).await;

    query::<()>(&node.url(), &["CONFIG", "SET", "maxmemory", "1"]).await.unwrap();

    messenger.bus().dispatch(Job::new(99)).await.unwrap_err();
    messenger.worker(["async"]).run_until(app.ledger.has(50, "done")).await.unwrap();
}
