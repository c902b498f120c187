//! A record of what handlers did, shared by the processes of one test.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use msgq::Envelope;
use parking_lot::Mutex;

/// Far longer than anything should take, even on a loaded machine.
const PATIENCE: Duration = Duration::from_mins(2);

#[derive(Clone)]
pub struct Ledger(Arc<Shared>);

type EntriesByKind = HashMap<String, Vec<Entry>>;

struct Shared {
    gate: PathBuf,
    file: File,
    read: Mutex<(BufReader<File>, String, EntriesByKind)>,
    envelopes: Mutex<Vec<(&'static str, Envelope)>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub id: u64,
    pub at: SystemTime,
    pub process: u32,
}

impl Ledger {
    pub fn open(folder: &Path) -> Self {
        let path = folder.join("ledger");
        let file = OpenOptions::new().create(true).append(true).open(&path).unwrap();
        let read = Mutex::new((BufReader::new(File::open(path).unwrap()), String::new(), HashMap::new()));
        Self(Arc::new(Shared { gate: folder.join("gate"), file, read, envelopes: Mutex::default() }))
    }

    /// One append for each line, so that processes do not mix their lines and a kill loses none.
    pub fn note(&self, what: &'static str, id: u64, envelope: Option<&Envelope>) {
        self.0.envelopes.lock().extend(envelope.map(|envelope| (what, envelope.clone())));
        let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros();
        // A kill can cut a write short, so each line also ends the one before it.
        (&self.0.file).write_all(format!("\n{what} {id} {micros} {} .\n", std::process::id()).as_bytes()).unwrap();
    }

    pub fn entries(&self, what: &str) -> Vec<Entry> {
        let (reader, line, entries) = &mut *self.0.read.lock();
        while reader.read_line(line).unwrap() > 0 && line.ends_with('\n') {
            if let [what, id, micros, process, "."] = line.split_whitespace().collect::<Vec<_>>()[..] {
                let at = SystemTime::UNIX_EPOCH + Duration::from_micros(micros.parse().unwrap());
                entries.entry(what.into()).or_default().push(Entry {
                    id: id.parse().unwrap(),
                    at,
                    process: process.parse().unwrap(),
                });
            }
            line.clear();
        }
        entries.get(what).cloned().unwrap_or_default()
    }

    /// In the order in which they were noted.
    pub fn ids(&self, what: &str) -> Vec<u64> {
        self.entries(what).iter().map(|entry| entry.id).collect()
    }

    pub fn sorted(&self, what: &str) -> Vec<u64> {
        let mut ids = self.ids(what);
        ids.sort_unstable();
        ids
    }

    /// Those of this process only.
    pub fn envelopes(&self, what: &str) -> Vec<Envelope> {
        self.0
            .envelopes
            .lock()
            .iter()
            .filter(|(noted, _)| *noted == what)
            .map(|(_, envelope)| envelope.clone())
            .collect()
    }

    pub fn open_gate(&self) {
        File::create(&self.0.gate).unwrap();
    }

    pub fn is_open(&self) -> bool {
        self.0.gate.exists()
    }

    pub async fn has(&self, count: usize, what: &str) {
        self.until(|| self.entries(what).len() >= count).await;
    }

    pub async fn until(&self, condition: impl Fn() -> bool) {
        let start = Instant::now();
        while !condition() {
            let counts = || ["start", "done", "retry", "parked"].map(|what| (what, self.entries(what).len()));
            assert!(start.elapsed() < PATIENCE, "gave up waiting, with {:?}", counts());
            tokio::time::sleep(Duration::from_millis(5) + start.elapsed() / 50).await;
        }
    }
}
