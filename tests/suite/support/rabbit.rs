//! A plain AMQP client, and a broker of a test's own.

use std::process::Stdio;

use lapin::{Channel, Connection};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::free_port;

pub fn url() -> String {
    std::env::var("MSGQ_TEST_AMQP").unwrap_or_else(|_| "amqp://guest:guest@127.0.0.1:5672/%2f".into())
}

pub async fn channel(url: &str) -> Channel {
    let connection =
        Connection::connect(url, Default::default()).await.expect("the server must be running; see CONTRIBUTING.md");
    connection.create_channel().await.unwrap()
}

/// Deletes every queue and exchange that a test may have made.
pub async fn remove(url: &str, prefix: &str) {
    let own = ["async", "other", "a", "b"].into_iter().flat_map(|queue| {
        ["", "_failed", "_failed_failed"].into_iter().flat_map(move |role| {
            ["", ".alone", ".due", ".due-to-route"].map(|cell| format!("{prefix}.{queue}{role}{cell}"))
        })
    });
    let levels = (0..34).rev().map(|level| format!("{level:02}")).chain(["due".into(), "stranded".into()]);
    let channel = channel(url).await;
    for name in levels.map(|level| format!("msgq.{prefix}.{level}")).chain(own).chain([prefix.into()]) {
        channel.queue_delete(name.as_str().into(), Default::default()).await.unwrap();
        channel.exchange_delete(name.as_str().into(), Default::default()).await.unwrap();
    }
}

/// A private node on loopback, with a short `consumer_timeout` and the smallest frames.
pub struct Node {
    folder: TempDir,
    ports: [u16; 2],
    server: Option<Child>,
}

impl Node {
    pub async fn start() -> Self {
        let mut node = Self { folder: TempDir::new().unwrap(), ports: [(); 2].map(|()| free_port()), server: None };
        let settings = format!(
            "listeners.tcp.default = 127.0.0.1:{}\ndistribution.listener.interface = 127.0.0.1\nconsumer_timeout = 2000\nframe_max = 8192\n",
            node.ports[0]
        );
        std::fs::write(node.folder.path().join("rabbitmq.conf"), settings).unwrap();
        std::fs::write(node.folder.path().join("advanced.config"), "[{rabbit, [{channel_tick_interval, 300}]}].")
            .unwrap();
        let server = node.command("rabbitmq-server").process_group(0).spawn().unwrap();
        node.server = Some(server);
        // lapin can leave a refused connection pending for ever.
        let url = node.url();
        let connect = || tokio::time::timeout(super::seconds(5), Connection::connect(&url, Default::default()));
        while !matches!(connect().await, Ok(Ok(_))) {
            assert!(node.server.as_mut().unwrap().try_wait().unwrap().is_none(), "the node did not start");
            tokio::time::sleep(super::millis(200)).await;
        }
        node
    }

    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.ports[0])
    }

    pub async fn control(&self, arguments: &[&str]) {
        assert!(self.command("rabbitmqctl").args(arguments).status().await.unwrap().success());
    }

    /// Stops the broker, which forgets all that is not on disk, and starts it again.
    pub async fn restart(&self) {
        self.control(&["eval", "rabbit:stop(), rabbit:start()."]).await;
    }

    fn command(&self, program: &str) -> Command {
        // Debian's commands on the PATH are wrappers that insist on the system's own node.
        let programs = std::env::var("MSGQ_TEST_RABBITMQ_BIN").unwrap_or_else(|_| "/usr/lib/rabbitmq/bin".into());
        let (mut command, folder) = (Command::new(format!("{programs}/{program}")), self.folder.path());
        command.current_dir(folder).env("HOME", folder).stdin(Stdio::null()).stdout(Stdio::null());
        command
            .env("RABBITMQ_NODENAME", format!("msgq{}@localhost", self.ports[0]))
            .env("RABBITMQ_DIST_PORT", self.ports[1].to_string());
        for (variable, file) in [
            ("CONFIG_FILE", "rabbitmq.conf"),
            ("ADVANCED_CONFIG_FILE", "advanced.config"),
            ("MNESIA_BASE", "data"),
            ("LOG_BASE", "log"),
            ("ENABLED_PLUGINS_FILE", "plugins"),
        ] {
            command.env(format!("RABBITMQ_{variable}"), folder.join(file));
        }
        command
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Some(group) = self.server.as_ref().and_then(Child::id) {
            _ = std::process::Command::new("kill").args(["-s", "KILL", "--", &format!("-{group}")]).status();
        }
    }
}
