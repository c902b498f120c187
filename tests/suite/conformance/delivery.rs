//! Storing and delivering.

use std::time::SystemTime;

use futures_util::future::{join_all, try_join_all};

use crate::support::*;

on_backends!(all:
    a_message_arrives_whole_with_its_id_and_stamps,
    one_slot_keeps_the_order,
    higher_priorities_go_first,
    nothing_is_delivered_early,
    concurrent_dispatches_and_workers_handle_each_message_once,
    a_cancelled_dispatch_harms_no_other,
    an_oversize_message_stops_a_bulk_dispatch_at_its_place,
    large_messages_pass,
);
on_backends!(stores: a_higher_priority_overtakes_what_was_given_back);

async fn a_message_arrives_whole_with_its_id_and_stamps(backend: Backend) {
    let app = App::on(backend);
    let (messenger, job) =
        (app.messenger().await, Job { text: "naïve 🦀 '); DROP TABLE x; -- \0 \\ \" ?".into(), ..Job::new(u64::MAX) });

    let call = messenger.bus().dispatch(job.clone()).destination("warehouse/1").metadata("tenant", job.text.clone());
    let sent = call.await.unwrap();
    assert_eq!(&*sent.last::<SentStamp>().unwrap().transport_name, "async");
    assert!(app.ledger.ids("start").is_empty());
    drain(&messenger).await;

    let [received] = &app.ledger.envelopes("done")[..] else { panic!("expected one run") };
    assert_eq!((received.id(), received.message()), (sent.id(), Some(&job)));
    assert_eq!((received.destination(), received.metadata("tenant")), (Some("warehouse/1"), Some(&*job.text)));
    assert_eq!(&*received.last::<ReceivedStamp>().unwrap().transport_name, "async");
}

async fn one_slot_keeps_the_order(backend: Backend) {
    let app = App::on(backend);
    // The slow one makes the worker give back what it has fetched ahead.
    let job = |id| Job::doing(id, if id == 300 { Act::Sleep(500) } else { Act::Succeed });

    drain(&app.dispatch((0..1000).map(job)).await).await;

    assert_eq!(app.ledger.ids("start"), range(1000));
}

async fn higher_priorities_go_first(backend: Backend) {
    let app = App::on(backend);
    let messenger = app.messenger().await;
    if app.backend.name == "quorum" {
        return assert_has!(
            messenger.bus().dispatch(Job::new(0)).priority(1).await.unwrap_err(),
            "it has no priorities"
        );
    }
    for (id, priority) in [(4, 0), (0, 9), (2, 5), (5, 0), (1, 9), (3, 1)] {
        messenger.bus().dispatch(Job::new(id)).priority(priority).await.unwrap();
    }
    assert_has!(messenger.bus().dispatch(Job::new(6)).priority(10).await.unwrap_err(), "from 0 to 9");

    drain(&messenger).await;

    assert_eq!(app.ledger.ids("done"), range(6));
}

async fn nothing_is_delivered_early(backend: Backend) {
    let app = App::on(backend);
    let (messenger, start) = (app.messenger().await, SystemTime::now());
    let bus = messenger.bus();
    let due = |id: u64| start + millis(id * 37) + std::time::Duration::from_micros(999);
    bus.dispatch(Job::new(100)).delay(std::time::Duration::from_hours(60 * 24)).await.unwrap();
    assert_has!(bus.dispatch(Job::new(101)).delay(std::time::Duration::MAX).await.unwrap_err(), "100 years");
    bus.dispatch(Job::new(0)).at(SystemTime::UNIX_EPOCH).await.unwrap();

    let dispatch = async {
        for id in (1..20).rev() {
            let call = bus.dispatch(Job::new(id));
            let delay = due(id).duration_since(SystemTime::now()).unwrap_or_default();
            if id % 2 == 0 { call.at(due(id)) } else { call.delay(delay) }.await.unwrap();
        }
        app.ledger.has(20, "done").await;
    };
    messenger.worker(["async"]).run_until(dispatch).await.unwrap();

    assert_eq!(app.ledger.sorted("start"), range(20));
    for start in app.ledger.entries("start").iter().filter(|start| start.id > 0) {
        assert!(start.at >= due(start.id), "{start:?} is early");
    }
}

async fn concurrent_dispatches_and_workers_handle_each_message_once(backend: Backend) {
    let app = App::on(backend);
    let messenger = app.messenger().await;
    let caller = |caller: u64| {
        let bus = messenger.bus();
        tokio::spawn(async move {
            for id in caller * 50..(caller + 1) * 50 {
                bus.dispatch(Job::new(id)).await.unwrap();
            }
        })
    };

    let callers = try_join_all((0..64).map(caller));
    let workers = try_join_all((0..3).map(|_| messenger.worker(["async"]).run_until(app.ledger.has(3200, "done"))));
    let (callers, workers) = tokio::join!(callers, workers);
    callers.and(Ok(workers.unwrap())).unwrap();
    drain(&messenger).await;

    assert_eq!(app.ledger.sorted("start"), range(3200));
}

async fn a_cancelled_dispatch_harms_no_other(backend: Backend) {
    let app = App::on(backend);
    let messenger = app.messenger().await;
    let call = async |id: u64| {
        let call = messenger.bus().dispatch(Job::new(id)).into_future();
        if id.is_multiple_of(2) { _ = call.await.unwrap() } else { _ = futures_util::FutureExt::now_or_never(call) }
    };

    join_all((0..400).map(call)).await;
    drain(&messenger).await;

    let even: Vec<_> = app.ledger.sorted("done").into_iter().filter(|id| id.is_multiple_of(2)).collect();
    assert_eq!(even, Vec::from_iter((0..400).step_by(2)));
}

async fn an_oversize_message_stops_a_bulk_dispatch_at_its_place(backend: Backend) {
    let app = App::with(backend, "transports: { async: { max_message_size: 1K } }");
    let messenger = app.messenger().await;
    let job = |id| Job { text: "secret".repeat(if id == 700 { 200 } else { 1 }), ..Job::new(id) };

    let error = messenger.bus().dispatch_all((0..1000).map(job)).await.unwrap_err();
    drain(&messenger).await;

    assert!(matches!(error, msgq::Error::Bulk { index: 700, dispatched: 700, .. }), "{error}");
    assert_has!(error, "stopped at message 701 with 700 dispatched", "`max_message_size` is 1024");
    assert!(!format!("{error} {error:?}").contains("secret"));
    assert_eq!(app.ledger.ids("done"), range(700));
}

async fn large_messages_pass(backend: Backend) {
    let app = App::on(backend);
    let text = "x".repeat((8 << 20) - 100);

    drain(&app.dispatch((0..3).map(|id| Job { text: text.clone(), ..Job::new(id) })).await).await;

    let sizes: Vec<_> =
        app.ledger.envelopes("done").iter().map(|done| done.message::<Job>().unwrap().text.len()).collect();
    assert_eq!(sizes, [text.len(); 3]);
}

async fn a_higher_priority_overtakes_what_was_given_back(backend: Backend) {
    let app = App::on(backend);
    let messenger = app.dispatch((1..9).map(|id| Job::doing(id, Act::Wait))).await;
    messenger.worker(["async"]).grace(millis(0)).run_until(app.ledger.has(8, "start")).await.unwrap();
    while app.counts("async").await[0] < 8 {}
    app.ledger.open_gate();

    messenger.bus().dispatch(Job::new(0)).priority(9).await.unwrap();
    drain(&messenger).await;

    assert_eq!(app.ledger.ids("done")[0], 0);
}
