//! Several workers, and workers that die.

use futures_util::future::join_all;

use crate::support::*;

on_backends!(durable:
    idle_workers_do_not_pass_a_suspect_round_for_ever,
    eight_workers_handle_twenty_thousand_messages_once_each,
    kills_at_random_moments_lose_nothing,
    a_message_that_aborts_its_worker_is_parked_and_its_neighbours_are_not,
    a_dead_workers_messages_come_back_without_spending_a_retry,
    a_suspect_does_not_idle_a_worker_behind_a_long_handler,
    restarts_do_not_reset_the_retry_count,
    sixteen_processes_create_the_schema_at_once,
);

async fn eight_workers_handle_twenty_thousand_messages_once_each(backend: Backend) {
    let app = App::on(backend);
    let workers: Vec<_> = (0..8).map(|_| app.spawn("consume async")).collect();
    app.ledger.has(8, "worker").await;

    app.dispatch((0..20_000).map(Job::new)).await;
    app.ledger.has(20_000, "done").await;
    for finished in join_all(workers.into_iter().map(Process::terminate)).await {
        finished.ok();
    }

    assert_eq!(app.ledger.sorted("start"), range(20_000));
    assert_eq!(app.counts("async").await, [0, 0, 0]);
    let done = app.ledger.entries("done");
    assert!(done.iter().any(|entry| entry.process != done[0].process), "one worker did everything");
}

async fn kills_at_random_moments_lose_nothing(backend: Backend) {
    const COUNT: u64 = 3000;
    let app = App::with_short_lease(backend);
    let act = |id: u64| [Act::Succeed, Act::Sleep(10), Act::Fail(1)][id as usize % 3];
    app.dispatch((0..COUNT).map(|id| Job::doing(id, act(id)))).await;

    let mut random = fastrand::Rng::with_seed(7);
    let mut workers: Vec<_> = (0..2).map(|_| app.spawn("consume async")).collect();
    let (mut starts, mut kills) = (0, workers.len());
    while starts < COUNT as usize {
        starts += random.usize(1..300);
        app.ledger.has(starts, "start").await;
        workers.swap_remove(random.usize(..2)).kill().await;
        workers.push(app.spawn("consume async"));
        kills += 1;
    }
    join_all(workers.into_iter().map(Process::kill)).await;
    let _last = app.spawn("consume async");
    while !app.audit(&range(COUNT)).await.lost.is_empty() {
        tokio::time::sleep(millis(200)).await;
    }

    assert!(app.ledger.ids("start").iter().all(|id| *id < COUNT));
    assert_only_unlucky(&app.failed().await, kills);
}

async fn a_message_that_aborts_its_worker_is_parked_and_its_neighbours_are_not(backend: Backend) {
    let app = App::with_short_lease(backend);
    app.dispatch((0..51).map(|id| Job::doing(id, if id == 4 { Act::Abort } else { Act::Sleep(30) }))).await;

    while app.run("consume async --stop-when-empty").await.status != Some(0) || app.failed().await.is_empty() {
        let runs = app.ledger.ids("start").iter().filter(|id| **id == 4).count() + 1;
        assert!(runs <= 5, "the message was not parked within five deliveries");
    }

    let [failed] = &app.failed().await[..] else { panic!("expected one parked message") };
    assert_eq!((&failed["type"], &failed["body"]), (&json!("Job"), &json!(r#"{"id":4,"act":"abort"}"#)));
    assert_has!(failed["error"], "died");
    let mut done = app.ledger.sorted("done");
    done.dedup();
    assert_eq!(done, Vec::from_iter((0..51).filter(|id| *id != 4)));
}

async fn a_dead_workers_messages_come_back_without_spending_a_retry(backend: Backend) {
    let app = App::with_short_lease(backend);
    let messenger = app.dispatch((0..100).map(|id| Job::doing(id, Act::Wait))).await;
    let worker = app.spawn("consume async --concurrency 100");
    app.ledger.has(100, "start").await;

    worker.kill().await;
    app.ledger.open_gate();
    messenger.worker(["async"]).run_until(app.ledger.has(100, "done")).await.unwrap();

    assert_eq!(app.ledger.sorted("done"), range(100));
    assert!(app.ledger.envelopes("done").iter().all(|done| done.retry_count() == 0));
}

async fn a_suspect_does_not_idle_a_worker_behind_a_long_handler(backend: Backend) {
    let app = App::with_short_lease(backend);
    let bus = app.dispatch([Job::doing(0, Act::Sleep(2000))]).await.bus();
    for starts in 1..=2 {
        let worker = app.spawn("consume async");
        app.ledger.has(starts, "start").await;
        worker.kill().await;
    }
    bus.dispatch(Job::doing(1, Act::Wait)).via("other").await.unwrap();
    let worker = app.spawn("consume other async");
    app.ledger.until(|| worker.stderr().contains("recovering") || !app.ledger.ids("done").is_empty()).await;

    bus.dispatch(Job::new(2)).await.unwrap();
    app.ledger.until(|| app.ledger.ids("done").contains(&2)).await;
    app.ledger.open_gate();

    app.ledger.until(|| app.ledger.ids("done").contains(&0) && app.ledger.ids("done").contains(&1)).await;
}

async fn restarts_do_not_reset_the_retry_count(backend: Backend) {
    let app = App::on(backend);
    app.dispatch([Job::doing(1, Act::Fail(u32::MAX))]).await;

    for _ in 0..4 {
        app.run("consume async --limit 1").await.ok();
    }

    assert_eq!((app.ledger.ids("start").len(), app.counts("async").await), (4, [0, 0, 0]));
    let [failed] = &app.failed().await[..] else { panic!("expected one record") };
    assert_eq!((&failed["attempts"], &failed["transport"]), (&json!(4), &json!("async")));
}

async fn sixteen_processes_create_the_schema_at_once(backend: Backend) {
    for backend in (0..5).map(|_| backend.another()) {
        let app = App::on(backend);

        let processes: Vec<_> = (0..16).map(|id| app.spawn(&format!(r#"dispatch Job {{"id":{id}}}"#))).collect();
        for finished in join_all(processes.into_iter().map(Process::finish)).await {
            finished.ok();
        }

        assert_eq!(app.counts("async").await, [16, 0, 0]);
    }
}

async fn idle_workers_do_not_pass_a_suspect_round_for_ever(backend: Backend) {
    let app = App::with_short_lease(backend);
    let mut workers = Vec::from_iter((0..6).map(|_| app.spawn("consume async")));
    app.ledger.has(6, "worker").await;
    app.dispatch([Job::doing(1, Act::Wait)]).await;

    for lapses in 1..=2 {
        app.ledger.has(lapses, "start").await;
        let running = app.ledger.entries("start")[lapses - 1].process;
        workers.remove(workers.iter().position(|worker| worker.id() == running).unwrap()).kill().await;
    }
    app.ledger.open_gate();

    app.ledger.has(1, "done").await;
    assert!(app.ledger.entries("parked").is_empty());
}
