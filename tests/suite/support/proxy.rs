//! A loopback proxy in front of a test's server, which can fail as networks do.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Network {
    Up,
    /// Holds each packet for a millisecond.
    Slow,
    /// Holds all traffic, and passes it on later.
    Stalled,
    /// Closes every connection, and each new one.
    Down,
}

#[derive(Clone, Copy)]
struct State {
    network: Network,
    /// Connections from before the latest half-opening never speak again.
    generation: u32,
    connections: usize,
}

pub struct Proxy {
    pub port: u16,
    state: watch::Sender<State>,
    task: JoinHandle<()>,
}

impl Proxy {
    pub async fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (state, watcher) = watch::channel(State { network: Network::Up, generation: 0, connections: 0 });
        let (port, server, counter) = (listener.local_addr().unwrap().port(), server.to_owned(), state.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                counter.send_modify(|state| state.connections += 1);
                connections.spawn(relay(client, server.clone(), watcher.clone()));
            }
        });
        Self { port, state, task }
    }

    pub fn set(&self, network: Network) {
        self.state.send_modify(|state| state.network = network);
    }

    /// How many it has accepted.
    pub fn connections(&self) -> usize {
        self.state.borrow().connections
    }

    /// Silences the open connections without closing them. New ones work.
    pub fn half_open(&self) {
        self.state.send_modify(|state| state.generation += 1);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn relay(client: TcpStream, server: String, mut state: watch::Receiver<State>) -> std::io::Result<()> {
    let server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
    let (up, down) = (pump(from_client, to_server, state.clone()), pump(from_server, to_client, state.clone()));
    tokio::select! {
        biased;
        _ = async { state.wait_for(|state| state.network == Network::Down).await.map(drop) } => Ok(()),
        ended = up => ended,
        ended = down => ended,
    }
}

async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    mut state: watch::Receiver<State>,
) -> std::io::Result<()> {
    let (mut buffer, generation) = (vec![0; 64 << 10], state.borrow().generation);
    loop {
        let size = from.read(&mut buffer).await?;
        let passes = |state: &State| state.generation == generation && state.network != Network::Stalled;
        let network = state.wait_for(passes).await.map(|state| state.network).map_err(std::io::Error::other)?;
        if size == 0 {
            return Ok(());
        }
        if network == Network::Slow {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        to.write_all(&buffer[..size]).await?;
    }
}
