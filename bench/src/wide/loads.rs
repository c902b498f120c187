//! Backlogs of many kinds. A drain's time includes starting and stopping its processes.

use std::io::{Seek, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use msgq::{Envelope, PriorityStamp};
use msgq_bench::{Act, Batched, Locked, Work};

use super::Figures;
use super::rig::Rig;
use crate::systems::Backend;

fn plain(count: u64) -> impl Iterator<Item = Work> + Send {
    (0..count).map(|_| Work::new(100, None))
}

/// The rate at which `workers` drain these messages.
async fn drain_rate(
    backend: Backend,
    overrides: &str,
    workers: usize,
    messages: Vec<impl Into<Envelope> + Send>,
) -> Result<f64> {
    let (rig, count) = (Rig::new(backend, overrides).await?, messages.len() as u64);
    rig.fill(messages.into_iter()).await?;
    let rate = rig.drain(workers, count).await?.rate();
    rig.close().await.map(|()| rate)
}

pub async fn bodies(figures: &mut Figures) -> Result<()> {
    for (size, bytes, count) in [("100 B", 100, 100_000), ("10 KB", 10_000, 20_000), ("1 MB", 1_000_000, 200)] {
        let rig = Rig::new(figures.backend, "").await?;
        figures.add(format!("{size}: stored a second"), rig.fill((0..count).map(|_| Work::new(bytes, None))).await?);
        let ran = rig.drain(1, count).await?;
        figures.add(format!("{size}: handled a second"), ran.rate());
        figures.add(format!("{size}: worker's peak MB"), ran.megabytes);
        rig.close().await?;
    }
    Ok(())
}

pub async fn handlers(figures: &mut Figures) -> Result<()> {
    for (name, count, every) in
        [("1 ms", 10_000, u64::MAX), ("100 ms", 240, 1), ("1 ms, and each 20th 100 ms", 4_000, 20)]
    {
        let work = (1..=count).map(|id| Work::new(100, Some(Act::Sleep(if id % every == 0 { 100 } else { 1 }))));
        figures.add(
            format!("Handlers that sleep {name}: a second"),
            drain_rate(figures.backend, "", 1, work.collect()).await?,
        );
    }
    Ok(())
}

pub async fn mixes(figures: &mut Figures) -> Result<()> {
    let backend = figures.backend;
    for workers in [2, 8] {
        figures.add(
            format!("{workers} processes: a second"),
            drain_rate(backend, "", workers, plain(100_000).collect()).await?,
        );
    }
    let ranked = plain(100_000)
        .zip((0..10).cycle())
        .map(|(work, priority)| Envelope::new(work).with(PriorityStamp { priority }));
    figures.add("Ten priorities: a second", drain_rate(backend, "", 1, ranked.collect()).await?);
    let failing = (0..100_000).map(|id| Work::new(100, (id % 2 == 0).then_some(Act::FailOnce)));
    figures.add("Half fail once, and wait 1 s: a second", drain_rate(backend, "", 1, failing.collect()).await?);
    Ok(())
}

pub async fn features(figures: &mut Figures) -> Result<()> {
    let (backend, count) = (figures.backend, 6_400);
    let (rig, start) = (Rig::new(backend, "").await?, Instant::now());
    let caller = async |first: u64| {
        for id in (first..count).step_by(64) {
            rig.bus.dispatch(Work::new(100, None)).unique(id.to_string()).await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..64).map(&caller)).await?;
    figures.add("Unique, 64 callers: stored a second", count as f64 / start.elapsed().as_secs_f64());
    figures.add("Unique: handled a second", rig.drain(1, count).await?.rate());
    rig.close().await?;

    let limited = "rate_limiter: { all: { policy: sliding_window, limit: 1000000, interval: 1 } }, transports: { async: { rate_limiter: all } }";
    figures
        .add("Under a rate limit with room: a second", drain_rate(backend, limited, 1, plain(count).collect()).await?);
    figures
        .add("A lock for each message: a second", drain_rate(backend, "", 1, (0..count).map(Locked).collect()).await?);
    figures.add("One lock for all: a second", drain_rate(backend, "", 1, (0..500).map(|_| Locked(0)).collect()).await?);
    figures.add("Batches of 100: a second", drain_rate(backend, "", 1, (0..100_000).map(|_| Batched).collect()).await?);

    if matches!(backend, Backend::Amqp | Backend::Redis) {
        let rig = Rig::new(backend, "transports: { async: { outbox: later }, later: '<local>' }").await?;
        rig.bus.dispatch_all(plain(50_000)).delay(Duration::from_millis(1)).await?;
        figures.add("Relayed from SQLite and handled: a second", rig.drain(1, 50_000).await?.rate());
        return rig.close().await;
    }
    let atomic = "default_bus: atomic, buses: { atomic: { middleware: [doctrine_transaction] } }";
    figures.add("A transaction for each: a second", drain_rate(backend, atomic, 1, plain(count).collect()).await?);
    Ok(())
}

/// 100 callers, with and without notifications. The median of four turns each.
pub async fn notifications(figures: &mut Figures) -> Result<()> {
    if figures.backend != Backend::Postgres {
        return Ok(());
    }
    let mut rates = [Vec::new(), Vec::new()];
    for is_on in [false, true, true, false].repeat(2) {
        let overrides = format!("transports: {{ async: {{ options: {{ use_notify: {is_on} }} }} }}");
        let (rig, start) = (Rig::new(figures.backend, &overrides).await?, Instant::now());
        let caller = async || {
            for work in plain(500) {
                rig.bus.dispatch(work).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..100).map(|_| caller())).await?;
        rates[usize::from(is_on)].push(1.0 / start.elapsed().as_secs_f64());
        rig.close().await?;
    }
    let [without, with] = rates.map(crate::report::median);
    figures.add("With notifications: % of the rate without", with / without * 100.0);
    Ok(())
}

/// The median of eight turns each, in an order that favours neither.
pub async fn metrics(figures: &mut Figures) -> Result<()> {
    let (rig, mut rates) = (Rig::new(figures.backend, "").await?, [Vec::new(), Vec::new()]);
    let count = if figures.backend == Backend::Amqp { 30_000 } else { 200_000 };
    for turn in [0, 1, 1, 0].repeat(4) {
        rig.fill(plain(count)).await?;
        let ran = rig.run(&format!("consume async --limit {count}{}", ["", " --listen 0"][turn])).await?;
        rates[turn].push(ran.rate());
    }
    let [without, with] = rates.map(crate::report::median);
    figures.add("With metrics: % of the rate without", with / without * 100.0);
    rig.close().await
}

pub async fn large(figures: &mut Figures) -> Result<()> {
    let (rig, million, failed) = (Rig::new(figures.backend, "").await?, 1_000_000, 100_000);
    rig.fill((0..failed).map(|_| Work::new(100, Some(Act::Refuse)))).await?;
    figures.add("Large: parked a second", failed as f64 / rig.drain(1, 0).await?.seconds);

    let (mut lines, line) = (tempfile::tempfile()?, serde_json::to_string(&Work::new(100, None))? + "\n");
    lines.write_all(line.repeat(million).as_bytes())?;
    lines.rewind()?;
    let ran = rig.run_with_input("dispatch Work", lines).await?;
    figures.add("Large: `dispatch` lines a second", million as f64 / ran.seconds);
    figures.add("Large: `dispatch` peak MB", ran.megabytes);
    // On RabbitMQ they would wait in queues that other transports share, and that no claim reads.
    if figures.backend != Backend::Amqp {
        rig.bus.dispatch_all(plain(million as u64)).delay(Duration::from_hours(24)).await?;
    }

    figures.add("Large: `stats` ms", rig.run("stats").await?.seconds * 1000.0);
    figures.add("Large: `failed:show` ms", rig.run("failed:show").await?.seconds * 1000.0);
    super::pages::measure(figures, &rig).await?;
    let ran = rig.run(&format!("consume async --limit {million}")).await?;
    ensure!(ran.handled == million as u64, "{} messages were handled", ran.handled);
    figures.add("Large: handled a second", ran.rate());
    figures.add("Large: worker's peak MB", ran.megabytes);
    let ran = rig.run("failed:retry --all --force").await?;
    figures.add("Large: `failed:retry` a second", failed as f64 / ran.seconds);
    figures.add("Large: `failed:retry` peak MB", ran.megabytes);
    rig.close().await
}
