//! A network that fails between msgq and its server.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use crate::support::*;

on_backends!(server:
    every_accepted_message_is_handled_through_cuts_stalls_and_half_open_connections,
    a_worker_waits_for_its_server_and_obeys_a_signal_meanwhile,
    a_refused_login_is_reported_without_its_password,
    stalled_limited_and_idle_transports_hold_up_no_later_one,
);

mod with_leases {
    use super::*;

    on_backends!(sql_server: an_outage_longer_than_the_lease_repeats_nothing);
}

on_backends!(redis: an_outage_longer_than_the_lease_repeats_nothing);
on_backends!(sql_server: a_pause_holds_for_a_worker_that_starts_during_an_outage);

async fn every_accepted_message_is_handled_through_cuts_stalls_and_half_open_connections(backend: Backend) {
    let (backend, proxy) = backend.with_lease(2).behind_proxy().await;
    let app = App::on(backend);
    let (bus, worker) = (app.messenger().await.bus(), app.spawn("consume async"));
    let (accepted, is_over) = (parking_lot::Mutex::new(BTreeSet::new()), std::sync::atomic::AtomicBool::new(false));

    let produce = async |caller: u64| {
        for id in (caller << 32..).take_while(|_| !is_over.load(std::sync::atomic::Ordering::Relaxed)) {
            if bus.dispatch(Job::doing(id, Act::Sleep(2))).await.is_ok() {
                accepted.lock().insert(id);
            }
            tokio::time::sleep(millis(10)).await;
        }
    };
    // Each fault strikes once the last one has been got over.
    let recovery = async || {
        let (stored, handled) = (accepted.lock().len(), app.ledger.ids("done").len());
        app.ledger.until(|| accepted.lock().len() > stored + 100).await;
        app.ledger.has(handled + 100, "done").await;
    };
    let disturb = async {
        for network in [Network::Down, Network::Stalled, Network::Down] {
            recovery().await;
            proxy.set(network);
            tokio::time::sleep(millis(700)).await;
            proxy.set(Network::Up);
        }
        recovery().await;
        proxy.half_open();
        recovery().await;
        is_over.store(true, std::sync::atomic::Ordering::Relaxed);
    };
    tokio::join!(join_all((0..4).map(produce)), disturb);

    app.ledger.until(|| accepted.lock().is_subset(&app.ledger.ids("done").into_iter().collect())).await;
    assert_has!(worker.terminate().await.ok().stderr, "claiming again");
}

async fn an_outage_longer_than_the_lease_repeats_nothing(backend: Backend) {
    let (backend, proxy) = backend.with_lease(RENEWABLE_LEASE).behind_proxy().await;
    let app = App::on(backend);
    let messenger = app.dispatch([Job::doing(0, Act::Wait)]).await;
    let workers = [app.spawn("consume async"), app.spawn("consume async")];
    app.ledger.has(1, "start").await;

    proxy.set(Network::Down);
    tokio::time::sleep(seconds(2 * RENEWABLE_LEASE)).await;
    proxy.set(Network::Up);
    app.ledger.until(|| workers.iter().all(|worker| worker.stderr().contains("claiming again"))).await;
    messenger.bus().dispatch(Job::doing(1, Act::Sleep(TAKEOVER_MILLIS / 2))).await.unwrap();
    app.ledger.has(1, "done").await;

    assert_eq!(app.ledger.ids("start"), [0, 1]);
}

async fn a_worker_waits_for_its_server_and_obeys_a_signal_meanwhile(backend: Backend) {
    let (backend, proxy) = backend.behind_proxy().await;
    let app = App::on(backend);
    app.dispatch([Job::new(1)]).await;

    for (started, network) in [(1, Network::Down), (2, Network::Stalled)] {
        proxy.set(network);
        let worker = app.spawn("consume async --grace 1h");
        app.ledger.has(started, "worker").await;
        worker.terminate().await.ok();
    }
    proxy.set(Network::Down);
    assert_has!(app.run("stats async").await.fails(1), "transport `async`");
    let worker = app.spawn("consume async --stop-when-empty");
    app.ledger.until(|| worker.stderr().contains("trying again")).await;
    proxy.set(Network::Up);

    worker.finish().await.ok();
    assert_eq!(app.ledger.ids("done"), [1]);
}

async fn a_refused_login_is_reported_without_its_password(backend: Backend) {
    let url =
        format!("{}://nobody_at_all:Zq9%40Xk7@{}/nowhere", backend.url().split(':').next().unwrap(), backend.address());
    let app = App::with_file("transports: { async: '%env(DSN)%' }");
    app.write(".env", format!("DSN={url}"));

    for command in ["consume async", "stats"] {
        let error = app.run(command).await.fails(2);

        assert_has!(error, "transport `async`");
        assert!(!error.contains("Zq9") && !error.contains("Xk7"), "{error}");
    }
}

async fn stalled_limited_and_idle_transports_hold_up_no_later_one(backend: Backend) {
    let proxy = Proxy::to(backend.address()).await;
    let stalled = backend.dsn("a").replacen(backend.address(), &format!("127.0.0.1:{}", proxy.port), 1);
    let limiter = "rate_limiter: { slow: { policy: sliding_window, limit: 1, interval: 1h } }";
    let others = format!("stalled: '{stalled}', limited: {{ dsn: '{}', rate_limiter: slow }}", backend.dsn("b"));
    let app = App::with(backend, &format!("{limiter}, transports: {{ {others} }}"));
    let messenger = app.messenger().await;
    let bus = messenger.bus();
    bus.dispatch_all((1000..1100).map(Job::new)).via("limited").await.unwrap();

    // One at a time: if each waited for the stalled transport's time limit, the test would never end.
    let one_by_one = async {
        app.ledger.has(1, "done").await;
        proxy.set(Network::Stalled);
        for id in 0..100 {
            bus.dispatch(Job::new(id)).await.unwrap();
            app.ledger.has(id as usize + 2, "done").await;
        }
        proxy.set(Network::Up);
    };
    messenger.worker(["stalled", "limited", "other", "async"]).run_until(one_by_one).await.unwrap();

    assert_eq!(app.ledger.ids("done")[1..], range(100));
}

async fn a_pause_holds_for_a_worker_that_starts_during_an_outage(backend: Backend) {
    let (backend, proxy) = backend.behind_proxy().await;
    let app = App::on(backend);
    app.dispatch([Job::new(1)]).await.pause("async").await.unwrap();
    proxy.set(Network::Down);
    let worker = app.spawn("consume async");
    app.ledger.until(|| worker.stderr().contains("cannot claim")).await;

    proxy.set(Network::Up);
    app.ledger.until(|| worker.stderr().contains("paused")).await;

    worker.terminate().await.ok();
    assert_eq!((app.ledger.ids("start"), app.counts("async").await), (vec![], [1, 0, 0]));
}
