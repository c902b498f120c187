//! `failed:show`, `failed:retry` and `failed:remove`.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::ops::ControlFlow;

use base64::Engine;
use clap::builder::NonEmptyStringValueParser;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::output::{Output, note, or_dash, progress, table};
use super::{Failure, Outcome, values};
use crate::admin::{FailedMessage, Failures, Filter, Remedy};
use crate::message::text::messages;
use crate::message::{MessageId, text};
use crate::messenger::Messenger;

#[derive(clap::Args, Debug)]
#[group(skip)]
struct Selection {
    /// Look only in this failure transport
    #[arg(long)]
    transport: Option<String>,

    /// Only messages of this type
    #[arg(long, value_name = "TYPE", group = "chosen")]
    class_filter: Option<String>,

    /// Only messages whose error has this text
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new(), group = "chosen")]
    error: Option<String>,

    /// Only messages that failed at or after this time
    #[arg(long, value_name = "TIME", value_parser = values::time, group = "chosen")]
    failed_after: Option<Timestamp>,

    /// Only messages that failed at or before this time
    #[arg(long, value_name = "TIME", value_parser = values::time, group = "chosen")]
    failed_before: Option<Timestamp>,
}

impl Selection {
    fn failures(&self, messenger: &Messenger, ids: &[MessageId]) -> Outcome<Failures> {
        let Self { failed_after, failed_before, .. } = *self;
        let (message_name, error) = (self.class_filter.clone(), self.error.clone());
        let filter = Filter {
            ids: ids.iter().copied().collect(),
            message_name,
            error,
            failed_after,
            failed_before,
            ..Filter::default()
        };
        Ok(Failures::new(messenger, self.transport.as_deref(), filter)?)
    }
}

async fn count_by_type(failures: Failures) -> Outcome<BTreeMap<Option<String>, u64>> {
    let count = |counts: &mut BTreeMap<_, u64>, failed: FailedMessage| {
        *counts.entry(failed.message_name).or_default() += 1;
        ControlFlow::Continue(())
    };
    Ok(failures.each(BTreeMap::new(), count).await?)
}

#[derive(clap::Args, Debug)]
#[group(id = "chosen", multiple = true, args = ["id"])]
pub struct Show {
    /// The message to show in full
    id: Option<MessageId>,

    /// The most messages to list, oldest first
    #[arg(long, value_name = "COUNT", default_value_t = 50)]
    max: usize,

    /// Count the messages of each type instead
    #[arg(long)]
    stats: bool,

    #[command(flatten)]
    selection: Selection,

    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Shown {
    id: MessageId,
    r#type: Option<String>,
    transport: Option<String>,
    failed_at: Option<Timestamp>,
    attempts: u32,
    error: String,
    body: String,
    /// The exact bytes, where they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

impl From<FailedMessage> for Shown {
    fn from(failed: FailedMessage) -> Self {
        let FailedMessage { id, message_name, transport, failed_at, attempts, error, body, .. } = failed;
        let body_base64 = str::from_utf8(&body).is_err().then(|| base64::prelude::BASE64_STANDARD.encode(&body));
        Self {
            id,
            r#type: message_name,
            transport,
            failed_at,
            attempts,
            error,
            body: String::from_utf8_lossy(&body).into(),
            body_base64,
        }
    }
}

impl Shown {
    const COLUMNS: [&str; 6] = ["Id", "Type", "Transport", "Failed at", "Attempts", "Error"];

    fn cells(&self, error_length: usize) -> [String; 6] {
        let failed_at = or_dash(self.failed_at.map(|time| format!("{time:.0}")));
        let error = text::shorten(self.error.clone(), error_length);
        [
            self.id.to_string(),
            or_dash(self.r#type.as_ref()),
            or_dash(self.transport.as_ref()),
            failed_at,
            self.attempts.to_string(),
            error,
        ]
    }

    fn in_full(&self) -> String {
        let fields = Self::COLUMNS.into_iter().zip(self.cells(usize::MAX)).chain([("Body", self.body.clone())]);
        fields.map(|(name, value)| format!("{name:<10} {}", text::printable(&value))).collect::<Vec<_>>().join("\n")
    }
}

impl Show {
    pub(super) async fn run(self, messenger: Messenger) -> Outcome {
        let failures = self.selection.failures(&messenger, self.id.as_slice())?;
        if self.stats {
            let counts = count_by_type(failures).await?;
            let report: Vec<_> = counts.iter().map(|(name, count)| json!({ "type": name, "count": count })).collect();
            let rows = counts.iter().map(|(name, count)| [or_dash(name.as_ref()), count.to_string()]);
            return self.output.print(&report, |_| table(["Type", "Count"], rows));
        }

        let mut shown: Vec<Shown> =
            failures.list(self.max.saturating_add(1)).await?.into_iter().map(Into::into).collect();
        if let Some(id) = self.id.filter(|_| shown.is_empty()) {
            return Err(Failure::failed(format!("no failed message has the id {id}")));
        }
        if shown.len() > self.max {
            shown.truncate(self.max);
            note(format_args!("Showing the first {}; --max shows more, and --stats counts all.", self.max));
        }
        self.output.print(&shown, |shown| match self.id {
            Some(_) => shown.iter().map(Shown::in_full).collect::<Vec<_>>().join("\n\n"),
            None if shown.is_empty() => "No failed messages.".into(),
            None => table(Shown::COLUMNS, shown.iter().map(|shown| shown.cells(120))).to_string(),
        })
    }
}

#[derive(clap::Args, Debug)]
#[group(id = "chosen", required = true, multiple = true, args = ["ids", "all"])]
pub struct Change {
    /// The messages, by the ids that `failed:show` lists
    ids: Vec<MessageId>,

    /// Every message that the filters take
    #[arg(long, conflicts_with = "ids")]
    all: bool,

    /// Do not ask first
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    selection: Selection,

    #[command(flatten)]
    output: Output,
}

impl Change {
    pub(super) async fn run(self, messenger: Messenger, remedy: Remedy) -> Outcome {
        let (verb, done) = remedy.words();
        let failures = || self.selection.failures(&messenger, &self.ids);
        let (mut chosen, mut total) = (failures()?, None);
        // Retrying messages that were named one by one destroys nothing.
        if !self.force && (remedy == Remedy::Remove || self.ids.is_empty()) {
            if !std::io::stdin().is_terminal() {
                return Err(Failure::usage("there is no terminal to confirm on; add --force"));
            }
            // What fails while the question waits is not what was agreed to.
            let note_row = |rows: &mut Vec<_>, failed: FailedMessage| {
                rows.push(failed.row());
                ControlFlow::Continue(())
            };
            let rows = failures()?.each(Vec::new(), note_row).await?;
            if !rows.is_empty() && !confirm(&format!("{verb} {}?", messages(rows.len())))? {
                return Err(Failure::failed(format!("nothing was {done}")));
            }
            total = Some(rows.len() as u64);
            chosen.filter.rows = Some(rows.into_iter().collect());
        }

        let bar = progress(total);
        let applied = chosen.apply(remedy, move |count| bar.inc(count)).await?;
        self.output.print(&json!({ done: applied.count }), |_| format!("{} {done}.", messages(applied.count)))?;
        let shortfall = applied.shortfall().map(Failure::failed);
        applied.error.map(Into::into).or(shortfall).map_or(Ok(()), Err)
    }
}

fn confirm(question: &str) -> Outcome<bool> {
    note(format_args!("{question} [y/N]"));
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
