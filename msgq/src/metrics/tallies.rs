//! Counts attempts. Each thread has a table of its own, since sharing counters would slow every message.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use rustc_hash::FxHashMap;

use crate::worker::observer::{Observation, Observer};

/// The upper bounds of the buckets, in seconds.
const BOUNDS: [f64; 13] = [0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 300.0, 1800.0, 7200.0, f64::INFINITY];
const COUNTERS: [(&str, &str); 3] = [
    ("messages_handled", "Messages whose handlers all succeeded."),
    ("messages_failed", "Attempts that failed."),
    ("messages_retried", "Failed attempts that will be retried."),
];
const HISTOGRAMS: [(&str, &str); 2] = [
    ("handler_duration_seconds", "The time of an attempt."),
    ("queue_wait_seconds", "From a message's due time to its start."),
];

#[derive(Clone, Debug, Default)]
pub(super) struct Tallies(Arc<[Shard; 32]>);

/// By the addresses of the transport and of the type's name. The alignment keeps it out of its neighbours' cache lines.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Shard(Mutex<FxHashMap<[usize; 3], (Labels, Tally)>>);

type Labels = [(&'static str, String); 2];

#[derive(Debug, Default)]
struct Tally {
    counters: [u64; COUNTERS.len()],
    /// Each with its sum in seconds.
    histograms: [(f64, [u64; BOUNDS.len()]); HISTOGRAMS.len()],
}

impl Tally {
    fn note(&mut self, histogram: usize, time: Duration) {
        let ((sum, buckets), seconds) = (&mut self.histograms[histogram], time.as_secs_f64());
        *sum += seconds;
        buckets[BOUNDS.partition_point(|bound| *bound < seconds)] += 1;
    }

    fn add(&mut self, other: &Self) {
        let add = |all: &mut [u64], more: &[u64]| all.iter_mut().zip(more).for_each(|(count, more)| *count += more);
        add(&mut self.counters, &other.counters);
        for ((sum, buckets), (other_sum, others)) in self.histograms.iter_mut().zip(&other.histograms) {
            *sum += other_sum;
            add(buckets, others);
        }
    }
}

impl Observer for Tallies {
    fn observe(
        &self,
        Observation { source, message, waited, took, is_handled, has_failed, will_retry }: Observation<'_>,
    ) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Ordering::Relaxed));

        let (message, mut shard) =
            (message.unwrap_or("unknown"), self.0[NUMBER.with(|number| number % self.0.len())].0.lock());
        let new = || ([("transport", source.name().into()), ("type", message.into())], Tally::default());
        let (_, tally) = shard
            .entry([std::ptr::from_ref(source).addr(), message.as_ptr().addr(), message.len()])
            .or_insert_with(new);
        tally
            .counters
            .iter_mut()
            .zip([is_handled, has_failed, will_retry])
            .for_each(|(count, applies)| *count += u64::from(applies));
        took.inspect(|time| tally.note(0, *time));
        waited.inspect(|time| tally.note(1, *time));
    }
}

impl Collector for Tallies {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut all = BTreeMap::<Labels, Tally>::new();
        for Shard(shard) in &*self.0 {
            shard.lock().values().for_each(|(labels, tally)| all.entry(labels.clone()).or_default().add(tally));
        }
        for (index, (name, help)) in COUNTERS.into_iter().enumerate() {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (labels, tally) in &all {
                family.encode_family(labels)?.encode_counter::<NoLabelSet, _, u64>(&tally.counters[index], None)?;
            }
        }
        for (index, (name, help)) in HISTOGRAMS.into_iter().enumerate() {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Histogram)?;
            for (labels, tally) in &all {
                let (sum, counts) = tally.histograms[index];
                let buckets = Vec::from_iter(BOUNDS.into_iter().zip(counts));
                family.encode_family(labels)?.encode_histogram::<NoLabelSet>(
                    sum,
                    counts.iter().sum(),
                    &buckets,
                    None,
                )?;
            }
        }
        Ok(())
    }
}
