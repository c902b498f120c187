//! `dispatch`.

use std::io::{BufRead, BufReader, IsTerminal, Read};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use tokio::sync::mpsc;

use super::output::{Output, note, progress};
use super::{Failure, Outcome, values};
use crate::bus::{self, Bus};
use crate::message::text::messages;
use crate::message::{Envelope, Error, MessageType};
use crate::messenger::Messenger;
use crate::serializer::Json;

/// Eight times the default `max_message_size`. Without a bound, input with no line breaks would fill memory.
const MAX_LINE: u64 = 64 << 20;
const BUFFER: usize = 1 << 20;

#[derive(clap::Args, Debug)]
pub struct Dispatch {
    /// The message's name, as `debug` lists it
    #[arg(value_name = "TYPE")]
    name: String,

    /// The message [default: one for each line of stdin]
    json: Option<String>,

    /// Deliver no sooner than this from now: 30s, 2h, or a number of milliseconds
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    delay: Option<Duration>,

    /// Deliver no sooner than this time, such as 2027-03-01T09:30:00Z
    #[arg(long, value_name = "TIME", value_parser = values::time, conflicts_with = "delay")]
    at: Option<Timestamp>,

    /// From 0 to 9; higher goes first
    #[arg(long, value_parser = clap::value_parser!(u8).range(0..=9))]
    priority: Option<u8>,

    /// Dispatch on this bus
    #[arg(short, long)]
    bus: Option<String>,

    /// Send to this transport instead of the message's route
    #[arg(long, value_name = "TRANSPORT")]
    via: Vec<String>,

    /// Skip it while a message with this key waits, runs or awaits a retry
    #[arg(long, value_name = "KEY", requires = "json")]
    unique: Option<String>,

    #[command(flatten)]
    output: Output,
}

/// Messages that were read together, and what stopped the reading, each with its line's number.
#[derive(Default)]
struct Lines {
    messages: Vec<(u64, Envelope)>,
    fault: Option<(u64, String)>,
}

impl Dispatch {
    pub(super) async fn run(self, messenger: Messenger) -> Outcome {
        let kind = message_type(&messenger, &self.name)?;
        let bus = self.bus.as_ref().map_or_else(|| Ok(messenger.bus()), |name| messenger.bus_named(name))?;
        self.warn_of_memory(&messenger, kind);
        let Some(json) = &self.json else {
            let count = self.dispatch_stdin(&bus, kind).await?;
            return self.output.print(&json!({ "dispatched": count }), |_| format!("Dispatched {}.", messages(count)));
        };
        let envelope =
            self.with_options(bus.dispatch(Json::read(kind, json.as_bytes()).map_err(Failure::usage)?)).await?;
        let sent: Vec<_> =
            envelope.all::<crate::message::stamp::SentStamp>().map(|stamp| &*stamp.transport_name).collect();
        let (name, id, is_skipped) = (kind.stored.name, envelope.id(), sent.is_empty() && envelope.was_duplicate());
        self.output.print(&json!({ "dispatched": u8::from(!is_skipped), "id": id, "transports": sent, "duplicate": envelope.was_duplicate() }), |_| match sent.is_empty() {
            true if is_skipped => format!("Skipped {name}, because another message has its unique key."),
            true => format!("Handled {name} {id} at once."),
            false => format!("Sent {name} {id} to {}.", sent.join(", ")),
        })
    }

    fn warn_of_memory(&self, messenger: &Messenger, kind: &MessageType) {
        let engine = &messenger.0.engine;
        let route = engine.core.routes.get(&kind.stored.id).filter(|_| self.via.is_empty());
        let routed = route.into_iter().flat_map(|route| &route.senders).map(|sender| &**sender.name());
        for name in routed.chain(self.via.iter().map(String::as_str)) {
            if engine.source(name).is_some_and(|source| source.endpoint.capabilities.in_process) {
                note(format_args!("warning: `{name}` is in memory, so what is sent there ends with this command"));
            }
        }
    }

    fn with_options<Payload>(&self, mut call: bus::Dispatch<Payload>) -> bus::Dispatch<Payload> {
        call = self.delay.into_iter().fold(call, bus::Dispatch::delay);
        call = self.at.into_iter().fold(call, bus::Dispatch::at);
        call = self.priority.into_iter().fold(call, bus::Dispatch::priority);
        call = self.unique.iter().fold(call, bus::Dispatch::unique);
        self.via.iter().fold(call, bus::Dispatch::via)
    }

    async fn dispatch_stdin(&self, bus: &Bus, kind: &'static MessageType) -> Outcome<usize> {
        let is_typed = std::io::stdin().is_terminal();
        if is_typed {
            note("Type one JSON message on each line, and end with Ctrl-D.");
        }
        let (sender, mut batches) = mpsc::channel(1);
        std::thread::Builder::new().spawn(move || read_lines(kind, std::io::stdin().lock(), &sender))?;

        let (bar, mut total) = ((!is_typed).then(|| progress(None)), 0);
        let stopped = |failure: Failure, line: u64, total: usize| {
            failure.reworded(|why| format!("stopped at line {line}, with {} stored: {why}", messages(total)))
        };
        while let Some(Lines { messages, fault }) = batches.recv().await {
            let (numbers, envelopes): (Vec<_>, Vec<_>) = messages.into_iter().unzip();
            match self.with_options(bus.dispatch_all(envelopes)).await {
                Ok(count) => total += count,
                Err(Error::Bulk { index, dispatched, source }) => {
                    let mut failure = Failure::from(*source);
                    if dispatched > index {
                        let (later, last) = (dispatched - index, numbers[numbers.len() - 1]);
                        failure = failure.reworded(|why| {
                            format!("{why}\n{later} of those stored are from later lines, up to line {last} at most")
                        });
                    }
                    return Err(stopped(failure, numbers[index], total + dispatched));
                }
                Err(error) => return Err(error.into()),
            }
            bar.iter().for_each(|bar| bar.set_position(total as u64));
            if let Some((line, why)) = fault {
                return Err(stopped(Failure::failed(why), line, total));
            }
        }
        Ok(total)
    }
}

pub(super) fn message_type(messenger: &Messenger, name: &str) -> Outcome<&'static MessageType> {
    MessageType::find(&messenger.0.engine.core.messages, name).map_err(Failure::usage)
}

/// Hands over what it has whenever the next line is not there yet, so that a slow pipe is not held up.
fn read_lines(kind: &'static MessageType, input: impl Read, batches: &mpsc::Sender<Lines>) {
    let mut input = BufReader::with_capacity(BUFFER, crate::config::text_reader(input));
    let (mut lines, mut line) = (Lines::default(), Vec::new());
    for number in 1.. {
        line.clear();
        let read = input.by_ref().take(MAX_LINE).read_until(b'\n', &mut line);
        let message = match &read {
            Err(error) => Some(Err(format!("cannot read stdin: {error}"))),
            Ok(size) if *size as u64 == MAX_LINE => Some(Err("the line is longer than the limit of 64 MiB".into())),
            Ok(_) => Some(line.trim_ascii_end()).filter(|json| !json.is_empty()).map(|json| Json::read(kind, json)),
        };
        match message {
            Some(Ok(envelope)) => lines.messages.push((number, envelope)),
            Some(Err(why)) => lines.fault = Some((number, why.replace("at line 1 column", "at column"))),
            None => {}
        }
        let is_over = lines.fault.is_some() || matches!(read, Ok(0));
        if !is_over && input.buffer().contains(&b'\n') {
            continue;
        }
        if batches.blocking_send(std::mem::take(&mut lines)).is_err() || is_over {
            return;
        }
    }
}
