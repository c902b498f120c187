//! Logs on stderr, for people or as JSON.

use std::fmt;
use std::io::IsTerminal;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::Record;
use tracing_subscriber::field::RecordFields;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FormatFields, FormattedFields};
use tracing_subscriber::prelude::*;

use crate::bus::trace::DISPATCH_TARGET;
use crate::message::text;

#[derive(clap::Args)]
pub(super) struct Logs {
    /// Log each message too
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    verbose: u8,

    /// Log only errors
    #[arg(short, long, global = true)]
    quiet: bool,

    /// How to write logs
    #[arg(long, global = true, value_enum, default_value_t, env = "MSGQ_LOG_FORMAT")]
    log_format: LogFormat,
}

#[derive(clap::ValueEnum, Clone, Copy, Default)]
enum LogFormat {
    #[default]
    Text,
    Json,
}

impl Logs {
    /// Comes after the application's set-up, and gives way to a subscriber that it installed.
    pub fn start(&self) {
        let info = Targets::new().with_default(LevelFilter::INFO);
        let usual = match (self.quiet, self.verbose) {
            (true, _) => Targets::new().with_default(LevelFilter::ERROR),
            // Writing out the span of each dispatch would slow bulk work, for lines that are never logged.
            (false, 0) => info.with_target(DISPATCH_TARGET, LevelFilter::WARN),
            (false, _) => info.with_target("msgq", LevelFilter::DEBUG),
        };
        let filter = std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty()).and_then(|text| text.parse().ok());
        let has_colours = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        // Its report of a closed stderr would panic.
        let layer =
            tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
        let layer = match self.log_format {
            LogFormat::Text => layer.with_ansi(has_colours).fmt_fields(ForPeople).boxed(),
            LogFormat::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
        };
        _ = tracing_subscriber::registry().with(layer).with(filter.unwrap_or(usual)).try_init();
    }
}

/// Writes fields as `name=value`, without those that are meant for OpenTelemetry.
struct ForPeople;

impl<'w> FormatFields<'w> for ForPeople {
    fn format_fields<R: RecordFields>(&self, mut writer: Writer<'w>, fields: R) -> fmt::Result {
        let (mut result, mut gap) = (Ok(()), "");
        fields.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let value = || text::printable(&format!("{value:?}"));
            result = result.and(match field.name().trim_start_matches("r#") {
                name if name.starts_with("otel.") || name.starts_with("messaging.") => return,
                "message" => write!(writer, "{gap}{}", value()),
                name => write!(writer, "{gap}{name}={}", value()),
            });
            gap = " ";
        });
        result
    }

    fn add_fields(&self, current: &'w mut FormattedFields<Self>, fields: &Record<'_>) -> fmt::Result {
        let mut more = String::new();
        self.format_fields(Writer::new(&mut more), fields)?;
        if more.is_empty() { Ok(()) } else { write!(current.as_writer(), " {more}") }
    }
}
