//! Exchanges, queues, delays and other clients.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use lapin::BasicProperties;
use lapin::options::{BasicGetOptions, BasicNackOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};

use crate::support::*;

on_backends!(amqp:
    a_message_with_no_route_is_an_error,
    a_retry_or_replay_returns_only_to_its_own_queue,
    many_different_delays_are_neither_early_nor_held_up,
    an_existing_queue_is_used_as_it_is,
    giving_a_message_back_again_and_again_never_makes_it_a_suspect,
);
on_backends!(classic:
    only_what_a_full_queue_takes_is_ok,
    a_routing_key_chooses_the_queue_and_outlasts_a_delay,
    delayed_messages_with_no_route_hold_up_no_other_destination,
    a_parked_message_is_routed_by_its_failure_transports_key,
    a_message_with_copies_can_be_retried,
    a_refusal_by_one_queue_sends_no_second_copy_to_another,
    a_priority_is_refused_where_other_arguments_hide_the_queues_own,
    pika_calls_a_worker,
    pika_answers_and_its_stray_replies_are_dropped,
    another_client_gets_each_of_many_replies_by_itself,
    a_bundle_of_replies_in_version_1_is_read,
    a_dead_node_in_the_dsn_is_passed_over,
    a_delivery_limit_drops_nothing,
);

/// `async` on an exchange with the queues `a` and `b`.
fn with_two_queues(backend: Backend, exchange: &str, [a, b]: [&str; 2]) -> App {
    let (Backend { prefix, name, .. }, url) = (&backend, backend.url());
    let queue =
        |queue, key| format!("{prefix}.{queue}: {{ binding_keys: ['{key}'], arguments: {{ x-queue-type: {name} }} }}");
    let options = format!(
        "exchange: {{ type: {exchange} }}, delay: {{ exchange_name: {prefix} }}, queues: {{ {}, {} }}",
        queue("a", a),
        queue("b", b)
    );
    let overrides = format!("transports: {{ async: {{ dsn: '{url}/{prefix}.async', options: {{ {options} }} }} }}");
    App::with(backend, &overrides)
}

async fn a_message_with_no_route_is_an_error(backend: Backend) {
    let app = App::on(backend);
    let (messenger, name) =
        (app.dispatch([Job::doing(0, Act::Fail(1))]).await, format!("{}.async", app.backend.prefix));
    messenger.worker(["async"]).limit(1).run().await.unwrap();
    let channel = rabbit::channel(app.backend.url()).await;

    channel.queue_unbind(name.as_str().into(), name.as_str().into(), "".into(), FieldTable::default()).await.unwrap();

    assert_has!(messenger.bus().dispatch(Job::new(1)).await.unwrap_err(), format!("exchange `{name}`"), "the key ``");
    messenger.worker(["async"]).run_until(app.ledger.has(1, "done")).await.unwrap();
}

async fn a_retry_or_replay_returns_only_to_its_own_queue(backend: Backend) {
    let app = with_two_queues(backend, "fanout", ["", ""]);
    let consume = |queue| format!("consume async --stop-when-empty --queues {}.{queue}", app.backend.prefix);
    app.dispatch([Job::doing(1, Act::Fail(u32::MAX))]).await;

    app.run(&consume("b")).await.ok();
    assert_eq!((app.ledger.ids("start").len(), app.counts("async").await[0]), (4, 1));

    app.run("failed:retry --all --force").await.ok();
    assert_eq!(app.counts("async").await[0], 2);
    assert_has!(app.run(&consume("c")).await.fails(2), "does not have the queues");
}

async fn a_routing_key_chooses_the_queue_and_outlasts_a_delay(backend: Backend) {
    let app = with_two_queues(backend, "topic", ["order.*", "#.urgent"]);
    let messenger = app.messenger().await;
    let send = |id, key: &str| {
        messenger.bus().dispatch(Job::doing(id, Act::Fail(1))).with(AmqpStamp::new(key).header("tenant", "7"))
    };

    send(0, "order.placed").await.unwrap();
    send(1, "mail.urgent").delay(millis(100)).await.unwrap();
    assert_has!(send(2, "nobody.wants").await.unwrap_err(), "the key `nobody.wants`");
    assert_has!(send(3, &"x".repeat(300)).await.unwrap_err(), "255 bytes");
    let b = [format!("{}.b", app.backend.prefix)];
    messenger.worker(["async"]).queues(b).run_until(app.ledger.has(1, "done")).await.unwrap();

    assert_eq!(app.ledger.ids("start"), [1, 1]);
    assert_eq!(app.ledger.envelopes("done")[0].last(), Some(&AmqpStamp::new("mail.urgent")));
}

async fn delayed_messages_with_no_route_hold_up_no_other_destination(backend: Backend) {
    let app = with_two_queues(backend, "direct", ["a", "b"]);
    let messenger = app.messenger().await;
    let bus = messenger.bus();
    bus.dispatch_all((100..200).map(Job::new)).with(AmqpStamp::new("typo")).delay(millis(20)).await.unwrap();

    // The retry and the other transport's message pass through the same level, behind those.
    bus.dispatch(Job::doing(0, Act::Fail(1))).with(AmqpStamp::new("a")).await.unwrap();
    bus.dispatch(Job::new(1)).via("other").delay(millis(20)).await.unwrap();
    messenger.worker(["async", "other"]).run_until(app.ledger.has(2, "done")).await.unwrap();

    assert_eq!(app.ledger.sorted("done"), [0, 1]);
}

async fn many_different_delays_are_neither_early_nor_held_up(backend: Backend) {
    let app = App::on(backend);
    let (messenger, mut random) = (app.messenger().await, fastrand::Rng::with_seed(29));
    let bus = messenger.bus();
    bus.dispatch(Job::new(9999)).delay(Duration::from_hours(1)).await.unwrap();
    assert_has!(
        bus.dispatch(Job::new(9999)).delay(Duration::from_hours(24 * 366 * 20)).await.unwrap_err(),
        "use an `outbox`"
    );

    let start = SystemTime::now();
    let due: Vec<_> = (0..1000).map(|_| start + millis(random.u64(0..3000))).collect();
    let sent = join_all((0..).zip(&due).map(|(id, due)| bus.dispatch(Job::new(id)).at(*due).into_future())).await;
    sent.into_iter().for_each(|sent| _ = sent.unwrap());
    messenger.worker(["async"]).run_until(app.ledger.has(1000, "done")).await.unwrap();

    assert_eq!(app.ledger.sorted("start"), range(1000));
    assert!(app.ledger.entries("start").iter().all(|start| start.at >= due[start.id as usize]));
}

async fn declare(app: &App, arguments: &[(&'static str, AMQPValue)]) -> lapin::Channel {
    let (channel, mut table) = (rabbit::channel(app.backend.url()).await, FieldTable::default());
    arguments.iter().for_each(|(name, value)| _ = table.insert((*name).into(), value.clone()));
    channel
        .queue_declare(format!("{}.async", app.backend.prefix).into(), QueueDeclareOptions::durable(), table)
        .await
        .unwrap();
    channel
}

async fn an_existing_queue_is_used_as_it_is(backend: Backend) {
    let app = App::on(backend);
    declare(&app, &[]).await;

    let messenger = app.dispatch([Job::new(1)]).await;
    assert_has!(messenger.bus().dispatch(Job::new(2)).priority(5).await.unwrap_err(), "has no priorities");
    drain(&messenger).await;

    assert_eq!(app.ledger.ids("done"), [1]);
}

async fn giving_a_message_back_again_and_again_never_makes_it_a_suspect(backend: Backend) {
    let app = App::on(backend);
    app.dispatch((0..4).map(|id| Job::doing(id, Act::Wait))).await;

    // A suspect would run alone, and so the four would not all start.
    for round in 1..=4 {
        let worker = app.spawn("consume async --grace 0");
        app.ledger.has(round * 4, "start").await;
        worker.terminate().await.ok();
    }

    assert_eq!(app.counts("async").await[0], 4);
}

async fn only_what_a_full_queue_takes_is_ok(backend: Backend) {
    let app = App::on(backend);
    declare(&app, &[("x-max-length", 1.into()), ("x-overflow", AMQPValue::LongString("reject-publish".into()))]).await;
    let bus = app.messenger().await.bus();

    let results = join_all((0..5).map(|id| bus.dispatch(Job::new(id)).into_future())).await;

    assert_eq!((results.iter().flatten().count(), app.counts("async").await[0]), (1, 1));
}

async fn a_refusal_by_one_queue_sends_no_second_copy_to_another(backend: Backend) {
    let app = with_two_queues(backend, "fanout", ["", ""]);
    let (channel, mut full) = (rabbit::channel(app.backend.url()).await, FieldTable::default());
    full.insert("x-max-length".into(), 0.into());
    full.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
    channel
        .queue_declare(format!("{}.b", app.backend.prefix).into(), QueueDeclareOptions::durable(), full)
        .await
        .unwrap();
    let bus = app.messenger().await.bus();
    // The first delay declares quorum queues, whose refusals are tried again for a while.
    bus.dispatch(Job::new(0)).delay(seconds(600)).await.unwrap();

    assert_has!(bus.dispatch(Job::new(1)).await.unwrap_err(), "may be full");

    assert_eq!(app.counts("async").await[0], 1);
}

async fn a_priority_is_refused_where_other_arguments_hide_the_queues_own(backend: Backend) {
    let app = App::on(backend);
    declare(&app, &[("x-message-ttl", 600_000.into())]).await;

    assert_has!(
        app.messenger().await.bus().dispatch(Job::new(1)).priority(5).await.unwrap_err(),
        "list all its arguments"
    );
}

async fn a_parked_message_is_routed_by_its_failure_transports_key(backend: Backend) {
    let (url, prefix) = (backend.url(), &backend.prefix);
    let transport = |queue, key| {
        let exchange = format!("exchange[type]=direct&exchange[default_publish_routing_key]={key}");
        format!("'{url}/{prefix}.async?{exchange}&queues[{prefix}.{queue}][binding_keys][]={queue}'")
    };
    for key in ["b", ""] {
        let transports = format!("async: {}, failed: {}", transport("a", "a"), transport("b", key));
        let app = App::with_file(format!(
            "{{ failure_transport: failed, transports: {{ {transports} }}, routing: {{ Job: async }} }}"
        ));

        app.dispatch([Job::doing(1, Act::Refuse)]).await.worker(["async"]).limit(1).run().await.unwrap();

        assert_eq!(app.json("failed:retry --all --force").await, json!({ "retried": 1 }));
        app.ledger.open_gate();
        drain(&app.messenger().await).await;
        assert_eq!(app.ledger.ids("done"), [1]);
    }
}

async fn a_message_with_copies_can_be_retried(backend: Backend) {
    let app = App::on(backend);
    let (channel, mut headers) = (declare(&app, &[]).await, FieldTable::default());
    headers.insert("CC".into(), AMQPValue::FieldArray(vec![AMQPValue::LongString("audit".into())].into()));
    let properties = BasicProperties::default().with_type("Job".into()).with_headers(headers);
    publish(&channel, &format!("{}.async", app.backend.prefix), json!(Job::doing(1, Act::Fail(1))), properties).await;
    let messenger = app.messenger().await;

    messenger.worker(["async"]).run_until(app.ledger.has(1, "done")).await.unwrap();

    let reserved = messenger.bus().dispatch(Job::new(2)).with(AmqpStamp::new("").header("CC", "audit")).await;
    assert_has!(reserved.unwrap_err(), "reserves the headers");
}

async fn a_delivery_limit_drops_nothing(backend: Backend) {
    let app = App::on(backend);
    let channel =
        declare(&app, &[("x-queue-type", AMQPValue::LongString("quorum".into())), ("x-delivery-limit", 8.into())])
            .await;
    app.dispatch([Job::doing(1, Act::Wait)]).await;
    let queue = format!("{}.async", app.backend.prefix);
    let got = channel.basic_get(queue.into(), Default::default()).await.unwrap().unwrap();
    got.delivery.nack(BasicNackOptions { requeue: true, multiple: false }).await.unwrap();

    // Each worker gives it back, or dies with it, until it is parked.
    for round in 1..=25 {
        let worker = app.spawn("consume async --grace 0");
        app.ledger.until(|| app.ledger.ids("start").len() >= round || !app.ledger.ids("parked").is_empty()).await;
        if round % 5 == 0 { worker.kill().await } else { _ = worker.terminate().await }
    }

    while app.counts("async").await[0] + app.failed().await.len() as u64 != 1 {}
}

fn pika(app: &App, role: &str) -> Process {
    let (script, queue) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/pika_peer.py"), format!("{}.async", app.backend.prefix));
    Process::spawn(app.command("/usr/bin/python3", &[script, role, app.backend.url(), &queue]))
}

async fn pika_calls_a_worker(backend: Backend) {
    let app = App::with(backend, "transports: { async: { message_type: Add } }");
    app.counts("async").await;
    let _worker = app.spawn("consume async");

    let replies = pika(&app, "call").finish().await.ok().stdout;

    assert_eq!(replies, format!("call-5 1005\ncall-{} {{\"error\":\"handler `add` failed: too large\"}}\n", u64::MAX));
}

async fn pika_answers_and_its_stray_replies_are_dropped(backend: Backend) {
    let app = App::with(backend, "routing: { Add: async }");
    app.counts("async").await;
    let (_server, messenger) = (pika(&app, "serve"), app.messenger().await);

    for n in [4, 21] {
        assert_eq!(messenger.bus().ask(Add::to(n)).await.unwrap(), n * 2);
    }

    app.ledger.until(|| messenger.reply_stats().strays == 6).await;
}

async fn next_in(channel: &lapin::Channel, queue: &str) -> lapin::message::Delivery {
    loop {
        if let Some(got) = channel.basic_get(queue.into(), BasicGetOptions { no_ack: true }).await.unwrap() {
            return got.delivery;
        }
    }
}

async fn publish(channel: &lapin::Channel, queue: &str, body: Value, properties: BasicProperties) {
    let body = body.to_string();
    channel.basic_publish("".into(), queue.into(), Default::default(), body.as_bytes(), properties).await.unwrap();
}

async fn another_client_gets_each_of_many_replies_by_itself(backend: Backend) {
    let app = App::with(backend, "transports: { async: { message_type: Add } }");
    let (channel, [queue, own]) =
        (declare(&app, &[]).await, ["async", "a"].map(|name| format!("{}.{name}", app.backend.prefix)));
    channel.queue_declare(own.as_str().into(), QueueDeclareOptions::durable(), FieldTable::default()).await.unwrap();
    for n in 0..300 {
        let request =
            BasicProperties::default().with_reply_to(own.as_str().into()).with_correlation_id(n.to_string().into());
        publish(&channel, &queue, json!({ "n": n }), request).await;
    }
    let _worker = app.spawn("consume async");

    for _ in 0..300 {
        let reply = next_in(&channel, &own).await;
        let n: u64 = reply.properties.correlation_id().as_ref().unwrap().as_str().parse().unwrap();
        assert_eq!(reply.data, (n + 1000).to_string().into_bytes());
    }
}

async fn a_bundle_of_replies_in_version_1_is_read(backend: Backend) {
    let app = App::with(backend, "routing: { Add: async }");
    let (channel, queue) = (declare(&app, &[]).await, format!("{}.async", app.backend.prefix));
    let bus = app.messenger().await.bus();

    let serve = async {
        let requests = [next_in(&channel, &queue).await, next_in(&channel, &queue).await];
        let reply = |request: &lapin::message::Delivery| {
            let id = request.properties.correlation_id().as_ref().unwrap().as_str();
            let n = serde_json::from_slice::<Add>(&request.data).unwrap().n;
            json!([{ "msgq-correlation-id": id }, (n * 2).to_string()])
        };
        let kind = BasicProperties::default().with_content_type("application/vnd.msgq.replies.v1+json".into());
        let address = requests[0].properties.reply_to().as_ref().unwrap().as_str();
        publish(&channel, address, requests.iter().map(reply).collect(), kind).await;
    };
    let (first, second, ()) = tokio::join!(bus.ask(Add::to(4)), bus.ask(Add::to(21)), serve);

    assert_eq!([first.unwrap(), second.unwrap()], [8, 42]);
}

async fn a_dead_node_in_the_dsn_is_passed_over(backend: Backend) {
    let dead = Proxy::to(backend.address()).await;
    dead.set(Network::Down);
    let dsn =
        backend.dsn("async").replacen(backend.address(), &format!("127.0.0.1:{},{}", dead.port, backend.address()), 1);
    let app = App::with(backend, &format!("transports: {{ async: '{dsn}' }}"));

    drain(&app.dispatch([Job::new(1)]).await).await;

    assert_eq!(app.ledger.ids("done"), [1]);
}
