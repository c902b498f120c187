//! An empty backend, a folder with a `messenger.yaml`, and the `app` to run there.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use msgq::{Bus, Envelope, Messenger};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;

use crate::systems::{Backend, Server};

pub struct Rig {
    pub bus: Bus,
    pub server: Server,
    pub url: String,
    folder: TempDir,
}

/// A command that has ended.
pub struct Ran {
    pub seconds: f64,
    pub megabytes: f64,
    pub handled: u64,
}

/// A worker that runs until this is finished.
pub struct Running {
    child: Child,
    /// Each report of a handler: when it ran, and how late, both in microseconds.
    reports: JoinHandle<Vec<(i64, i64)>>,
}

impl Rig {
    /// `overrides` is YAML that is merged over the plain settings.
    pub async fn new(backend: Backend, overrides: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let url = backend.url(folder.path());
        let server = Server::connect(&url).await?;
        server.clear().await?;
        let local = format!("sqlite://{}/beside.db", folder.path().display());
        let store = if backend == Backend::Amqp { format!("'{local}'") } else { "~".into() };
        let (dsn, overrides) = (server.dsn(&url), overrides.replace("<local>", &local));
        let yaml = format!(
            "{{ store: {store}, transports: {{ async: '{dsn}' }}, routing: {{ Work: async, Locked: async, Batched: async }},
            default_bus: plain, buses: {{ plain: ~ }}, when@dev: {{ {overrides} }} }}"
        );
        let file = folder.path().join("messenger.yaml");
        std::fs::write(&file, yaml)?;
        std::fs::write(folder.path().join(".env"), format!("DATABASE_URL={url}"))?;
        let rig = Self { bus: Messenger::builder().config_file(file).build().await?.bus(), server, url, folder };
        rig.run("consume async --stop-when-empty").await?;
        Ok(rig)
    }

    pub async fn close(self) -> Result<()> {
        self.server.clear().await
    }

    fn command(&self, arguments: &str) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?.with_file_name("app"));
        command.args(arguments.split(' ')).current_dir(self.folder.path()).kill_on_drop(true);
        Ok(command)
    }

    pub async fn run(&self, arguments: &str) -> Result<Ran> {
        self.run_with_input(arguments, Stdio::null()).await
    }

    pub async fn run_with_input(&self, arguments: &str, input: impl Into<Stdio>) -> Result<Ran> {
        let start = Instant::now();
        let output = self.command(arguments)?.stdin(input).output().await?;
        let (seconds, errors) = (start.elapsed().as_secs_f64(), String::from_utf8(output.stderr)?);
        ensure!(output.status.success(), "`{arguments}` failed: {errors}");
        let (peak, handled) = errors.lines().last().and_then(|line| line.split_once(' ')).context("no report")?;
        Ok(Ran { seconds, megabytes: peak.parse::<f64>()? / 1024.0, handled: handled.parse()? })
    }

    /// Stores the messages in bulk, and returns the rate.
    pub async fn fill(&self, messages: impl Iterator<Item: Into<Envelope>> + Send) -> Result<f64> {
        let start = Instant::now();
        Ok(self.bus.dispatch_all(messages).await? as f64 / start.elapsed().as_secs_f64())
    }

    /// Runs workers until nothing is left, and checks that they handled `count` messages. Returns the slowest.
    pub async fn drain(&self, workers: usize, count: u64) -> Result<Ran> {
        let all = try_join_all((0..workers).map(|_| self.run("consume async --stop-when-empty"))).await?;
        let handled = all.iter().map(|ran| ran.handled).sum();
        ensure!(handled == count, "{handled} of {count} messages were handled");
        let slowest =
            all.into_iter().max_by(|one, other| one.seconds.total_cmp(&other.seconds)).context("no worker")?;
        Ok(Ran { handled, ..slowest })
    }

    /// Starts a worker, and gives it a second to settle.
    pub async fn start(&self, arguments: &str) -> Result<Running> {
        let mut child = self.command(arguments)?.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().context("no stdout")?).lines();
        let reports = tokio::spawn(async move {
            let mut reports = Vec::new();
            while let Ok(Some(line)) = lines.next_line().await {
                reports.extend(line.split_once(' ').and_then(|(at, late)| at.parse().ok().zip(late.parse().ok())));
            }
            reports
        });
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok(Running { child, reports })
    }
}

impl Ran {
    pub fn rate(&self) -> f64 {
        self.handled as f64 / self.seconds
    }
}

impl Running {
    fn id(&self) -> Result<String> {
        Ok(self.child.id().context("the worker has ended")?.to_string())
    }

    pub fn megabytes(&self) -> Result<f64> {
        Ok(msgq_bench::status_of(&self.id()?, "VmRSS").context("no memory figure")? as f64 / 1024.0)
    }

    /// The percentage of one core that it uses over the next seconds.
    pub async fn load(&self, seconds: u64) -> Result<f64> {
        let nanoseconds = || -> Result<f64> {
            let of_thread = |thread: std::io::Result<std::fs::DirEntry>| -> Result<f64> {
                let times = std::fs::read_to_string(thread?.path().join("schedstat"))?;
                Ok(times.split(' ').next().context("no time")?.parse()?)
            };
            std::fs::read_dir(format!("/proc/{}/task", self.id()?))?.map(of_thread).sum()
        };
        let before = nanoseconds()?;
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        Ok((nanoseconds()? - before) / 1e7 / seconds as f64)
    }

    pub async fn finish(mut self) -> Result<Vec<(i64, i64)>> {
        self.child.kill().await?;
        Ok(self.reports.await?)
    }
}
