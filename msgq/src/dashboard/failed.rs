//! `/failed`: grouping, filtering, opening, retrying and removing parked messages.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use askama::Template;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum_extra::extract::{Form, Query};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::PATIENCE;
use super::index::{Entry, Index, MAX_MESSAGES};
use super::page::{Page, render};
use crate::admin::{FailedMessage, Failures, Filter, Remedy};
use crate::message::{MessageId, text};

const PAGE_SIZE: usize = 50;
const GROUPS_SHOWN: usize = 12;
const BODY_SHOWN: usize = 256 << 10;

/// The filter, as the address and the forms carry it.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Search {
    #[serde(rename = "type")]
    name: String,
    error: String,
    group: String,
    page: usize,
}

impl Search {
    fn found<'a>(&self, index: &'a Index) -> Vec<&'a Entry> {
        let given = |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let filter = Filter { message_name: given(&self.name), error: given(&self.error), ..Filter::default() };
        let is_in_group = |entry: &Entry| self.group.is_empty() || index.groups[entry.group] == self.group;
        index.entries.iter().filter(|entry| is_in_group(entry) && filter.takes(&entry.failed)).collect()
    }

    fn fields(&self) -> Vec<(&'static str, &str)> {
        [("type", &*self.name), ("error", &self.error), ("group", &self.group)]
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .collect()
    }

    fn path(&self, page: usize) -> String {
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        format!("/failed?{}", query.extend_pairs(self.fields()).append_pair("page", &page.to_string()).finish())
    }
}

#[derive(Template)]
#[template(path = "failed.html")]
struct List<'a> {
    page: Page,
    search: Search,
    index: Option<&'a Index>,
    total: u64,
    /// Each with its type and error, its id and its count.
    groups: Vec<(&'a (String, String), &'a String, u64)>,
    types: Vec<&'a str>,
    shown: &'a [&'a Entry],
    last_page: usize,
}

impl List<'_> {
    fn is_cut_short(&self) -> bool {
        self.index.is_some_and(|index| index.entries.len() >= MAX_MESSAGES)
    }

    fn summary(&self, entry: &Entry) -> String {
        text::shorten(entry.failed.error.clone(), 200)
    }
}

impl Page {
    pub async fn index(&self, patience: std::time::Duration) -> Option<Arc<Index>> {
        let shared = Arc::clone(&self.shared);
        let read = || async move {
            let _alone = shared.listing.lock().await;
            Index::read(&shared.messenger).await
        };
        self.shared.failures.get(patience, read).await
    }
}

pub(super) async fn list(page: Page, Query(mut search): Query<Search>) -> Response {
    let (known, none) = (page.index(PATIENCE).await, Index::default());
    let index = known.as_deref().unwrap_or(&none);
    let (found, mut counts) = (search.found(index), vec![0; index.groups.len()]);
    found.iter().for_each(|entry| counts[entry.group] += 1);
    let mut groups: Vec<_> = index
        .groups
        .iter()
        .zip(counts)
        .filter(|(_, count)| *count > 0)
        .map(|((key, id), count)| (key, id, count))
        .collect();
    groups.sort_by_key(|(.., count)| Reverse(*count));
    groups.truncate(GROUPS_SHOWN);
    let types = std::collections::BTreeSet::from_iter(
        index.groups.keys().map(|(name, _)| name.as_str()).filter(|name| !name.is_empty()),
    );

    let last_page = found.len().saturating_sub(1) / PAGE_SIZE;
    search.page = search.page.min(last_page);
    let (shown, types) =
        (found.chunks(PAGE_SIZE).nth(search.page).unwrap_or_default(), types.into_iter().take(200).collect());
    render(&List { page, search, index: known.as_deref(), total: found.len() as u64, groups, types, shown, last_page })
}

#[derive(Template)]
#[template(path = "message.html")]
struct Message {
    page: Page,
    failed: Option<FailedMessage>,
    is_waiting: bool,
}

impl Message {
    fn body(&self, failed: &FailedMessage) -> String {
        text::shorten(String::from_utf8_lossy(&failed.body).into(), BODY_SHOWN)
    }

    fn stamps(&self, failed: &FailedMessage) -> Vec<(String, Box<RawValue>)> {
        serde_json::from_str(&failed.stamps).unwrap_or_default()
    }
}

#[derive(Deserialize)]
pub(super) struct Row {
    row: Option<u64>,
}

pub(super) async fn show(page: Page, Path(id): Path<HashMap<String, String>>, Query(copy): Query<Row>) -> Response {
    let (index, id) = (page.index(PATIENCE).await, id.get("message").and_then(|id| id.parse::<MessageId>().ok()));
    let is_it = |entry: &&Entry| Some(entry.failed.id) == id && copy.row.is_none_or(|row| row == entry.failed.row());
    let failed = match index.as_deref().and_then(|index| index.entries.iter().find(is_it)) {
        Some(entry) if !entry.is_whole => {
            let _alone = page.shared.listing.lock().await;
            let whole = async { chosen(&page, [entry.failed.row()].into())?.list(1).await };
            whole.await.ok().and_then(|mut found| found.pop())
        }
        entry => entry.map(|entry| entry.failed.clone()),
    };
    let status = if failed.is_none() && index.is_some() { StatusCode::NOT_FOUND } else { StatusCode::OK };
    (status, render(&Message { page, failed, is_waiting: index.is_none() })).into_response()
}

fn chosen(page: &Page, rows: HashSet<u64>) -> crate::Result<Failures> {
    Failures::new(&page.shared.messenger, None, Filter { rows: Some(rows), ..Filter::default() })
}

/// Exactly one of `selected` and `all` is given.
#[derive(Deserialize)]
pub(super) struct Change {
    selected: Option<Remedy>,
    all: Option<Remedy>,
    #[serde(default)]
    row: Vec<u64>,
    /// What failed after the list was read has not been seen, and is left alone.
    seen: Option<Timestamp>,
    /// The sum of the rows that were confirmed. If they are others by now, it asks again.
    confirmed: Option<u64>,
}

#[derive(Template)]
#[template(path = "confirm.html")]
struct Confirm {
    page: Page,
    search: Search,
    change: Change,
    remedy: Remedy,
    count: String,
    sum: u64,
}

pub(super) async fn change(page: Page, Query(search): Query<Search>, Form(change): Form<Change>) -> Response {
    let Some(remedy) = change.selected.xor(change.all) else { return StatusCode::UNPROCESSABLE_ENTITY.into_response() };
    let mut rows: HashSet<_> = change.row.iter().copied().collect();
    if change.all.is_some() {
        let index = match page.shared.failures.last() {
            Some(index) => index,
            None => page.index(std::time::Duration::from_secs(60)).await.unwrap_or_default(),
        };
        let is_seen = |entry: &&Entry| change.seen.is_some_and(|seen| entry.failed.failed_at <= Some(seen));
        rows = search.found(&index).into_iter().filter(is_seen).map(|entry| entry.failed.row()).collect();
    }
    let (count, back, (verb, done)) = (text::messages(rows.len()), search.path(search.page), remedy.words());
    // An empty filter would take every message.
    if rows.is_empty() {
        return page.change(String::new(), &back, async { Err("Select some messages first.".into()) }).await;
    }
    let sum = rows.iter().copied().fold(0, u64::wrapping_add);
    if change.confirmed != Some(sum) {
        return render(&Confirm { page, search, change, remedy, count, sum });
    }
    let (shared, failures) = (Arc::clone(&page.shared), chosen(&page, rows));
    let apply = async move {
        let _alone = shared.listing.lock().await;
        let applied = async { failures?.apply(remedy, drop).await }.await;
        shared.failures.forget();
        let applied = applied.map_err(|why| why.to_string())?;
        let (report, fault) =
            (format!("{} {done}", text::messages(applied.count)), applied.error.as_ref().map(ToString::to_string));
        fault.or(applied.shortfall()).map_or(Ok(format!("{report}.")), |why| Err(format!("{report}; {why}")))
    };
    page.change(format!("{verb}: working on {count}…"), &back, apply).await
}
