//! Producers and workers under seeded faults, and a ledger of what became of each accepted message.
//!
//! `MSGQ_CHAOS_MESSAGES` makes it longer, and `MSGQ_SEED` picks other faults.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::support::*;

/// A fault strikes each time that about so many more messages have been accepted.
const MESSAGES_BETWEEN_FAULTS: u64 = 1500;
const CALLERS: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Terminate,
    Freeze,
    Cut,
    Stall,
    Restart,
}

enum Server {
    File,
    Sql(sql_node::Node),
    Redis(redis_node::Node),
    Rabbit(rabbit::Node),
}

fn job(id: u64) -> Job {
    Job::doing(
        id,
        [(100, Act::Refuse), (10, Act::Fail(1)), (7, Act::Sleep(2))]
            .iter()
            .find(|(every, _)| id.is_multiple_of(*every))
            .map_or(Act::Succeed, |(_, act)| *act),
    )
}

async fn strike(fault: Fault, app: &App, worker: &mut Process, server: &mut Server, proxy: Option<&Proxy>) {
    match (fault, server) {
        (Fault::Kill, _) => std::mem::replace(worker, app.spawn("consume async --grace 0")).kill().await,
        (Fault::Terminate, _) => _ = std::mem::replace(worker, app.spawn("consume async --grace 0")).terminate().await,
        (Fault::Freeze, _) => {
            // For longer than its lease, and on SQLite perhaps with the write lock.
            worker.signal("STOP");
            tokio::time::sleep(millis(2500)).await;
            worker.signal("CONT");
        }
        (Fault::Cut | Fault::Stall, _) => {
            proxy.unwrap().set(if fault == Fault::Cut { Network::Down } else { Network::Stalled });
            tokio::time::sleep(millis(400)).await;
            proxy.unwrap().set(Network::Up);
        }
        (Fault::Restart, Server::Sql(node)) => node.restart().await,
        (Fault::Restart, Server::Redis(node)) => node.restart().await,
        (Fault::Restart, Server::Rabbit(node)) => node.restart().await,
        (Fault::Restart, Server::File) => unreachable!(),
    }
}

async fn nothing_is_lost(backend: Backend, mut server: Server) {
    let (backend, proxy, mut faults) = match server {
        Server::File => (backend, None, vec![Fault::Kill, Fault::Kill, Fault::Terminate, Fault::Freeze]),
        _ => {
            let (backend, proxy) = backend.behind_proxy().await;
            (
                backend,
                Some(proxy),
                vec![
                    Fault::Kill,
                    Fault::Kill,
                    Fault::Terminate,
                    Fault::Freeze,
                    Fault::Cut,
                    Fault::Stall,
                    Fault::Restart,
                ],
            )
        }
    };
    let (app, mut random) = (App::on(backend.with_lease(2)), fastrand::Rng::with_seed(setting("MSGQ_SEED", 1)));
    let mut workers = Vec::from_iter((0..3).map(|_| app.spawn("consume async --grace 0")));
    let (buses, wanted) =
        ([app.messenger().await.bus(), app.messenger().await.bus()], setting("MSGQ_CHAOS_MESSAGES", 10_000));
    let (accepted, next_id, allowed) = (Mutex::new(Vec::new()), AtomicU64::new(0), AtomicU64::new(0));
    let count = || accepted.lock().len() as u64;

    // Producers stay one round ahead of the faults, so that each fault meets traffic.
    let produce = async |bus: &Bus| {
        while count() < wanted {
            let id = (count() < allowed.load(Relaxed)).then(|| next_id.fetch_add(1, Relaxed));
            match id {
                Some(id) if bus.dispatch(job(id)).await.is_ok() => accepted.lock().push(id),
                _ => tokio::time::sleep(millis(20)).await,
            }
        }
    };
    let disturb = async {
        let mut struck = BTreeMap::<_, u32>::new();
        for (round, due) in (0..wanted).step_by(MESSAGES_BETWEEN_FAULTS as usize).enumerate() {
            allowed.store(due + MESSAGES_BETWEEN_FAULTS, Relaxed);
            let due = wanted.min(due + random.u64(1..MESSAGES_BETWEEN_FAULTS / 2));
            app.ledger.until(|| count() >= due).await;
            if round.is_multiple_of(faults.len()) {
                random.shuffle(&mut faults);
            }
            let fault = faults[round % faults.len()];
            strike(fault, &app, &mut workers[random.usize(..3)], &mut server, proxy.as_ref()).await;
            *struck.entry(fault).or_default() += 1;
        }
        struck
    };
    let (_, struck) = tokio::join!(join_all(buses.iter().cycle().take(CALLERS as usize).map(produce)), disturb);

    if let Server::Rabbit(node) = &server {
        // A listing holds its messages, and a long one would outlast the node's short limit.
        node.control(&["eval", "application:set_env(rabbit, consumer_timeout, 1800000)."]).await;
    }
    // RabbitMQ may take three minutes to move a delayed message on after a restart.
    let (accepted, mut best) = (accepted.into_inner(), (usize::MAX, Instant::now()));
    let audit = loop {
        let audit = app.audit(&accepted).await;
        best = best.min((audit.lost.len(), Instant::now()));
        if audit.lost.is_empty() || best.1.elapsed() > seconds(if app.backend.is_amqp() { 200 } else { 30 }) {
            break audit;
        }
        tokio::time::sleep(millis(500)).await;
    };
    let Audit { lost, parked, repeats } = audit;
    println!(
        "{}: {} accepted, {struck:?}, {} lost, {parked} parked, {repeats} repeats",
        app.backend.name,
        accepted.len(),
        lost.len()
    );
    assert!(lost.is_empty(), "lost: {lost:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn sqlite() {
    nothing_is_lost(Backend::sqlite(), Server::File).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL's programs"]
async fn postgres() {
    let node = sql_node::Node::start(true).await;
    nothing_is_lost(Backend::new("postgres", node.url()), Server::Sql(node)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs MariaDB's programs"]
async fn mysql() {
    let node = sql_node::Node::start(false).await;
    nothing_is_lost(Backend::new("mysql", node.url()), Server::Sql(node)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Redis's programs"]
async fn redis() {
    let node = redis_node::Node::start("appendonly yes\nappendfsync always", &[]).await;
    nothing_is_lost(Backend::on_redis(&node.url(), ""), Server::Redis(node)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ's programs"]
async fn rabbitmq() {
    let node = rabbit::Node::start().await;
    nothing_is_lost(Backend::on_broker("classic", &node.url()), Server::Rabbit(node)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_audit_finds_a_message_that_has_vanished() {
    let app = App::on(Backend::sqlite());
    let messenger = app.dispatch((0..200).map(job)).await;
    app.backend.sql().await.execute("DELETE FROM msgq_messages WHERE CAST(body AS TEXT) LIKE '{\"id\":43,%'").await;

    drain(&messenger).await;

    let Audit { lost, parked, repeats } = app.audit(&range(200)).await;
    assert_eq!((lost, parked, repeats), (vec![43], 2, 0));
}
