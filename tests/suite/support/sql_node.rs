//! A PostgreSQL or MariaDB server of a test's own, which it can crash.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use msgq::sqlx::{Connection, MySqlConnection, PgConnection};
use tempfile::TempDir;
use tokio::process::Command;

use super::{Process, free_port, millis};

pub struct Node {
    is_postgres: bool,
    port: u16,
    process: Option<Process>,
    pub folder: TempDir,
    /// Ends the server's command line, from its next start on.
    pub flags: String,
}

impl Node {
    pub async fn start(is_postgres: bool) -> Self {
        let folder = TempDir::new().unwrap();
        let mut node = Self { is_postgres, port: free_port(), process: None, folder, flags: String::new() };
        std::fs::set_permissions(&node.folder, std::fs::Permissions::from_mode(0o777)).unwrap();
        let data = node.folder.path().join("data").display().to_string();
        let create = match is_postgres {
            true => format!("initdb --auth=trust --username=postgres --no-sync {data}"),
            false => {
                format!("mariadb-install-db --no-defaults --auth-root-authentication-method=normal --datadir={data}")
            }
        };
        node.run(&create).finish().await.ok();
        node.restart().await;
        node
    }

    /// Neither server runs as root.
    pub fn run(&self, line: &str) -> Process {
        let mut command = Command::new("setpriv");
        if self.folder.path().metadata().unwrap().uid() == 0 {
            command.args(["--reuid=nobody", "--regid=nogroup", "--clear-groups"]);
        }
        let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
        let programs: String = versions.map(|version| format!(":{}/bin", version.unwrap().path().display())).collect();
        command.env("PATH", format!("{}:/usr/sbin{programs}", std::env::var("PATH").unwrap()));
        command.args(line.split_whitespace()).current_dir(&self.folder);
        Process::spawn(command)
    }

    pub fn url(&self) -> String {
        match self.is_postgres {
            true => format!("postgres://postgres@127.0.0.1:{}/postgres", self.port),
            false => format!("mysql://root@127.0.0.1:{}/test", self.port),
        }
    }

    /// PostgreSQL takes its other processes with it only on SIGQUIT, which writes nothing out either.
    fn crash(&self) {
        self.process.iter().for_each(|process| process.signal(if self.is_postgres { "QUIT" } else { "KILL" }));
    }

    /// Ends the server with no shutdown, and waits until it has recovered.
    pub async fn restart(&mut self) {
        self.crash();
        if let Some(process) = self.process.take() {
            process.finish().await;
        }
        let (folder, port, url, flags) = (self.folder.path().display(), self.port, self.url(), &self.flags);
        self.process = Some(self.run(&match self.is_postgres {
            true => format!("postgres -D data -h 127.0.0.1 -p {port} -k {folder} {flags}"),
            false => format!("mariadbd --no-defaults --datadir={folder}/data --socket={folder}/socket --bind-address=127.0.0.1 --port={port} {flags}"),
        }));
        while if self.is_postgres {
            PgConnection::connect(&url).await.is_err()
        } else {
            MySqlConnection::connect(&url).await.is_err()
        } {
            tokio::time::sleep(millis(50)).await;
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.crash();
    }
}
