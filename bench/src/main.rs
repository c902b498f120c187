//! Runs msgq at its defaults and its peers at their best settings, in turns, and prints medians and ratios.

mod report;
mod scenario;
mod systems;
mod wide;

use anyhow::{Context, Result};
use clap::Parser;
use report::Row;
use scenario::Scenario;
use systems::{Backend, Role};

#[derive(Parser)]
struct Options {
    /// The backends to measure [default: all]
    #[arg(value_enum)]
    backends: Vec<Backend>,

    /// The scenarios to run [default: all that apply]
    #[arg(long, short, value_enum, value_delimiter = ',')]
    scenarios: Vec<Scenario>,

    /// Run only the systems whose names have this text
    #[arg(long, default_value = "")]
    only: String,

    /// How often to run each; the median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,

    /// How many messages to drain, or to enqueue in bulk
    #[arg(long, default_value_t = 100_000)]
    messages: u64,

    /// Run these probes of msgq alone instead, or with no names all
    #[arg(long, value_enum, value_delimiter = ',', num_args = 0..)]
    wide: Option<Vec<wide::Probe>>,

    /// How long the soak and snapshot probes run
    #[arg(long, default_value_t = 600)]
    soak_seconds: u64,

    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,

    /// Also draw the drains, into this SVG file
    #[arg(long)]
    chart: Option<std::path::PathBuf>,
}

fn or_all<T: clap::ValueEnum>(chosen: &[T]) -> &[T] {
    if chosen.is_empty() { T::value_variants() } else { chosen }
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(probes) = &options.wide {
        return probe(or_all(probes), &options).await;
    }
    let mut rows = Vec::new();
    for &backend in or_all(&options.backends) {
        for &scenario in or_all(&options.scenarios).iter().filter(|scenario| scenario.applies_to(backend)) {
            rows.push(measure(backend, scenario, &options).await?);
        }
    }
    println!("{}", if options.json { serde_json::to_string_pretty(&rows)? } else { report::table(&rows) });
    Ok(options.chart.iter().try_for_each(|file| std::fs::write(file, report::chart(&rows)))?)
}

async fn probe(probes: &[wide::Probe], options: &Options) -> Result<()> {
    let (backends, mut figures) = (or_all(&options.backends), Vec::new());
    for probe in probes {
        for &backend in backends {
            figures.extend(
                probe.run(backend, options.soak_seconds).await.with_context(|| format!("{probe:?} on {backend:?}"))?,
            );
        }
    }
    println!(
        "{}",
        if options.json { serde_json::to_string_pretty(&figures)? } else { wide::table(backends, &figures) }
    );
    Ok(())
}

/// The systems take turns, because a machine's speed drifts.
async fn measure(backend: Backend, scenario: Scenario, options: &Options) -> Result<Row> {
    let mut entrants = scenario.entrants(backend);
    entrants.retain(|entrant| entrant.name.contains(&options.only));
    let mut samples = vec![Vec::new(); entrants.len()];
    for round in 1..=options.rounds {
        for (entrant, samples) in entrants.iter().zip(&mut samples) {
            let folder = tempfile::tempdir()?;
            let url = backend.url(folder.path());
            let system = (entrant.open)(url.clone()).await?;
            let figure = scenario.run(&system, &url, scenario.share(backend, options.messages)).await;
            system.close().await?;
            match figure.with_context(|| format!("{} on {backend:?}, {scenario:?}", entrant.name)) {
                Ok(figure) => {
                    eprintln!("{backend:?} {scenario:?} {}: {figure:.2}", entrant.name);
                    samples.push(figure);
                }
                // A peer that stalls now and then is judged by its good rounds.
                Err(error) if entrant.role == Role::Peer && (!samples.is_empty() || round < options.rounds) => {
                    eprintln!("left out: {error:#}");
                }
                Err(error) => return Err(error),
            }
        }
    }
    Ok(Row::new(backend, scenario, entrants.iter().zip(samples)))
}
