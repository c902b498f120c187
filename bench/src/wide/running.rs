//! Workers that stay up: idle, on schedules, under a limit and under steady load.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use msgq::Messenger;
use msgq::jiff::Timestamp;
use msgq_bench::{Act, Work};
use sqlx::{Connection, Executor, PgConnection};
use tokio::time::{interval, sleep};

use super::Figures;
use super::rig::{Rig, Running};
use crate::systems::Backend;

/// In milliseconds.
fn lateness(reports: &[(i64, i64)], percentile: usize) -> Result<f64> {
    ensure!(!reports.is_empty(), "no handler ran");
    let mut times: Vec<_> = reports.iter().map(|(_, late)| *late).collect();
    times.sort_unstable();
    Ok(times[(times.len() - 1) * percentile / 100] as f64 / 1000.0)
}

fn reporting() -> Work {
    Work::new(100, Some(Act::Report(Some(Timestamp::now()))))
}

pub async fn idle(figures: &mut Figures) -> Result<()> {
    let rig = Rig::new(figures.backend, "").await?;
    rig.bus.dispatch(Work::default()).await?;
    figures.add("Start, handle one and exit: ms", rig.run("consume async --limit 1").await?.seconds * 1000.0);
    let worker = rig.start("consume async").await?;
    figures.add("Idle: % of a core", worker.load(8).await?);
    figures.add("Idle: MB", worker.megabytes()?);
    figures.add("To a handler in another process: p50 ms", median_lateness(&rig, worker).await?);
    rig.close().await?;

    // It accepts connections, and never answers.
    let silent = std::net::TcpListener::bind("127.0.0.1:0")?;
    let others = format!(
        "rate_limiter: {{ slow: {{ policy: sliding_window, limit: 1, interval: 1h }} }}, transports: {{ stopped: 'redis://{}', \
         idle: '<local>', limited: {{ dsn: '<local>?queue_name=limited', rate_limiter: slow }} }}",
        silent.local_addr()?
    );
    let rig = Rig::new(figures.backend, &others).await?;
    rig.bus.dispatch_all(vec![Work::default(); 100]).via("limited").await?;
    let worker = rig.start("consume stopped limited idle async").await?;
    figures.add("The same, behind a stopped, a limited and an idle transport", median_lateness(&rig, worker).await?);
    rig.close().await
}

async fn median_lateness(rig: &Rig, worker: Running) -> Result<f64> {
    for count in 0..100 {
        rig.bus.dispatch(reporting()).await?;
        sleep(Duration::from_millis(40 + count % 17)).await;
    }
    lateness(&worker.finish().await?, 50)
}

pub async fn schedules(figures: &mut Figures) -> Result<()> {
    let rig = async |cron: fn(usize) -> String| {
        let task = |id| format!("t{id}: {{ cron: '{}', message: Work, body: {{ act: {{ Report: ~ }} }} }},", cron(id));
        Rig::new(
            figures.backend,
            &format!("schedules: {{ default: {{ {} }} }}", (0..1000).map(task).collect::<String>()),
        )
        .await
    };
    let yearly = rig(|_| "#yearly".into()).await?;
    let worker = yearly.start("consume scheduler_default").await?;
    sleep(Duration::from_secs(2)).await;
    let load = worker.load(8).await?;
    worker.finish().await?;
    yearly.close().await?;

    // About 17 fall due at the start of each second.
    let each_minute = rig(|id| format!("{} * * * * *", id % 60)).await?;
    let worker = each_minute.start("consume scheduler_default async").await?;
    sleep(Duration::from_secs(12)).await;
    let reports = worker.finish().await?;
    let settled = &reports[reports.len() / 4..];
    figures.add("1,000 schedules, idle: % of a core", load);
    figures.add("1,000 schedules, each once a minute: p50 ms late", lateness(settled, 50)?);
    figures.add("1,000 schedules, each once a minute: p99 ms late", lateness(settled, 99)?);
    each_minute.close().await
}

pub async fn limit(figures: &mut Figures) -> Result<()> {
    let limited = "rate_limiter: { api: { policy: sliding_window, limit: 100, interval: 1 } }, transports: { async: { rate_limiter: api } }";
    let rig = Rig::new(figures.backend, limited).await?;
    let mut workers = try_join_all((0..4).map(|_| rig.start("consume async"))).await?;
    rig.fill((0..3000).map(|_| reporting())).await?;
    sleep(Duration::from_secs(5)).await;
    let mut starts = workers.remove(0).finish().await?;
    sleep(Duration::from_secs(7)).await;
    starts.extend(try_join_all(workers.into_iter().map(|worker| worker.finish())).await?.concat());
    starts.sort_unstable();
    ensure!(starts.len() > 1000, "only {} started", starts.len());

    let in_a_second = |first: usize| starts[first..].partition_point(|(at, _)| *at < starts[first].0 + 1_000_000);
    figures.add("Limit of 100: most in any second", (0..starts.len()).map(in_a_second).max().unwrap_or(0) as f64);
    figures.add("Limit of 100: average", 1000.0 / ((starts[1000].0 - starts[0].0) as f64 / 1e6));
    rig.close().await
}

/// 5,000 messages a second. It compares the second tenth with the last.
pub async fn soak(figures: &mut Figures, seconds: u64) -> Result<()> {
    let rig = Rig::new(figures.backend, "").await?;
    let (worker, mut tenths) = (rig.start("consume async").await?, Vec::new());
    for _ in 0..10 {
        tenths.push((steady_load(&rig, seconds / 10, 5000).await?, worker.megabytes()?, rig.server.megabytes().await?));
    }
    let reports = worker.finish().await?;
    for (name, (span, memory, stored)) in [("early", &tenths[1]), ("late", &tenths[9])] {
        let reports = within(span, &reports);
        figures.add(
            format!("Soak, {name}: handled a second"),
            reports.len() as f64 * 1e8 / (span.end - span.start) as f64,
        );
        figures.add(format!("Soak, {name}: p99 ms"), lateness(&reports, 99)?);
        figures.add(format!("Soak, {name}: worker's MB"), *memory);
        stored.inspect(|stored| figures.add(format!("Soak, {name}: backend's MB"), *stored));
    }
    figures.add("Soak: worst ms", lateness(&reports, 100)?);
    rig.close().await
}

/// 1,000 messages a second beside a million that are not due, while another session holds a snapshot, and then after it.
pub async fn snapshot(figures: &mut Figures, seconds: u64) -> Result<()> {
    if figures.backend != Backend::Postgres {
        return Ok(());
    }
    let rig = Rig::new(figures.backend, "").await?;
    rig.bus.dispatch_all((0..1_000_000).map(|_| Work::new(100, None))).delay(Duration::from_hours(24)).await?;
    let (worker, mut holder) = (rig.start("consume async").await?, PgConnection::connect(&rig.url).await?);
    holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await?;
    let first = steady_load(&rig, seconds / 10, 1000).await?;
    steady_load(&rig, seconds * 8 / 10, 1000).await?;
    let last = steady_load(&rig, seconds / 10, 1000).await?;
    holder.close().await?;
    let after = steady_load(&rig, seconds / 10, 1000).await?;

    let reports = worker.finish().await?;
    for (name, span) in [("first tenth", first), ("last tenth", last), ("afterwards", after)] {
        for percentile in [50, 99] {
            figures.add(
                format!("Old snapshot, {name}: p{percentile} ms"),
                lateness(&within(&span, &reports), percentile)?,
            );
        }
    }
    rig.close().await
}

/// Stores `rate` messages a second, of which each hundredth reports. Returns its time, in microseconds since 1970.
async fn steady_load(rig: &Rig, seconds: u64, rate: u32) -> Result<Range<i64>> {
    let (start, mut pace) = (Timestamp::now().as_microsecond(), interval(Duration::from_secs(100) / rate));
    for _ in 0..seconds * u64::from(rate) / 100 {
        pace.tick().await;
        rig.fill((1..100).map(|_| Work::new(100, None)).chain([reporting()])).await?;
    }
    Ok(start..Timestamp::now().as_microsecond())
}

fn within(span: &Range<i64>, reports: &[(i64, i64)]) -> Vec<(i64, i64)> {
    reports.iter().copied().filter(|(at, _)| span.contains(at)).collect()
}

pub async fn in_process(figures: &mut Figures) -> Result<()> {
    let (bus, count) = (Messenger::builder().config_text("{}").build().await?.bus(), 2_000_000);
    let start = Instant::now();
    for _ in 0..count {
        bus.dispatch(Work::default()).await?;
    }
    figures.add("Handled at once: ns", start.elapsed().as_nanos() as f64 / f64::from(count));
    let php = std::process::Command::new("php").arg(concat!(env!("CARGO_MANIFEST_DIR"), "/in_process.php")).output()?;
    figures.add("Handled at once, by Symfony: ns", String::from_utf8(php.stdout)?.parse()?);
    Ok(())
}
