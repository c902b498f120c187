//! Triggers and their options, on the virtual clock.

use std::time::Duration;

use msgq::jiff::Timestamp;
use msgq::jiff::tz::TimeZone;

use crate::support::*;

#[derive(Message, Serialize, Deserialize)]
struct Chime {
    #[serde(default)]
    tone: String,
}

#[message_handler]
async fn chime(chime: &Chime, envelope: &Envelope, trace: Inject<Trace>) {
    trace.note(format!("{}{}", envelope.last::<ScheduledStamp>().unwrap().due_at, chime.tone));
}

#[cron_task("0 9 * * *", schedule = "office")]
#[cron_task("0 17 * * *", schedule = "office", transport = "async")]
#[periodic_task("5h", from = "2027-01-01 10:00", until = "2027-01-01 20:00", schedule = "office")]
async fn rounds(tick: Tick, envelope: &Envelope, trace: Inject<Trace>) {
    trace.note(format!(
        "{} {}",
        tick.due_at().strftime("%H"),
        envelope.last::<ReceivedStamp>().unwrap().transport_name
    ));
}

const HOUR: Duration = Duration::from_hours(1);
const NEW_YEAR: &str = "2027-01-01T00:00:00Z";

fn time(text: &str) -> Timestamp {
    text.parse().unwrap()
}

async fn starting(at: &str, yaml: &str) -> msgq::Result<(TestMessenger, Trace)> {
    let (trace, builder) = (Trace::default(), TestMessenger::builder().only(chime).start_at(time(at)));
    Ok((builder.config_text(yaml).provide(trace.clone()).build().await?, trace))
}

/// With one recurring `Chime` of these keys.
async fn chiming(at: &str, keys: &str) -> msgq::Result<(TestMessenger, Trace)> {
    starting(at, &format!("schedules: {{ default: {{ ctx: {{ message: Chime, {keys} }} }} }}")).await
}

fn runs(trace: &Trace) -> Vec<Timestamp> {
    trace.take().iter().map(|text| time(text)).collect()
}

/// The times are those of Symfony Scheduler, except in the rows that say how `ours` differ.
#[tokio::test]
async fn next_runs_agree_with_symfony() {
    for line in include_str!("triggers.jsonl").lines() {
        let mut row: serde_json::Map<String, Value> = serde_json::from_str(line).unwrap();
        let [after, next, _] = ["after", "next", "ours"].map(|key| row.remove(key).unwrap_or_default());
        let keys: Vec<_> = row.iter().map(|(key, value)| format!("{key}: {value}")).collect();
        let built = chiming(after.as_str().unwrap(), &keys.join(", ")).await;
        let Some(expected) = serde_json::from_value::<Option<Vec<Timestamp>>>(next).unwrap() else {
            assert!(built.is_err(), "{line}");
            continue;
        };
        let (app, trace) = built.expect(line);
        let end = if row.contains_key("until") { app.now() + HOUR * 24 } else { *expected.last().unwrap() };

        app.advance(app.now().duration_until(end).unsigned_abs()).await.unwrap();

        assert_eq!(runs(&trace), expected, "{line}");
    }
}

#[tokio::test]
async fn hashed_fields_get_symfonys_numbers() {
    for (hashed, first) in [
        ("#hourly", "2027-01-01T00:39"),
        ("#daily", "2027-01-01T14:39"),
        ("#midnight", "2027-01-01T02:39"),
        ("#weekly", "2027-01-02T14:39"),
        ("#monthly", "2027-01-21T14:39"),
        ("#yearly", "2027-11-21T14:39"),
        ("#(10-20) # * * *", "2027-01-01T14:19"),
        ("# # # # #", "2027-11-07T14:39"),
    ] {
        let ((app, trace), first) =
            (chiming(NEW_YEAR, &format!("cron: '{hashed}'")).await.unwrap(), time(&format!("{first}Z")));

        app.advance(app.now().duration_until(first).unsigned_abs()).await.unwrap();

        assert_eq!(runs(&trace), [first], "{hashed}");
    }
}

#[tokio::test]
async fn a_fixed_time_runs_once_each_local_day_of_a_year() {
    for zone in ["Europe/Berlin", "America/New_York", "Australia/Lord_Howe"] {
        for (cron, clock) in [("30 2 * * *", "02:30"), ("0 12 * * *", "12:00"), ("45 1 * * *", "01:45")] {
            let (app, trace) = chiming(NEW_YEAR, &format!("cron: '{cron}', timezone: {zone}")).await.unwrap();

            app.advance(HOUR * 24 * 365).await.unwrap();

            let local: Vec<_> = runs(&trace).iter().map(|run| TimeZone::get(zone).unwrap().to_datetime(*run)).collect();
            assert_eq!(local.len(), 365, "{cron} in {zone}");
            assert!(local.is_sorted_by(|day, next| day.date().tomorrow().unwrap() == next.date()), "{cron} in {zone}");
            let moved: Vec<_> =
                local.iter().map(|run| run.strftime("%R").to_string()).filter(|run| run != clock).collect();
            let is_skipped = clock == "02:30" && zone != "Australia/Lord_Howe";
            assert_eq!(moved, Vec::from_iter(is_skipped.then_some("03:00")), "{cron} in {zone}");
        }
    }
}

#[tokio::test]
async fn an_hourly_task_runs_in_every_hour_of_the_long_and_the_short_day() {
    for (midnight, hours) in [("2027-10-31T00:00+02:00", 25), ("2027-03-28T00:00+01:00", 23)] {
        let (app, trace) = chiming(midnight, "cron: '0 * * * *', timezone: Europe/Berlin").await.unwrap();

        app.advance(HOUR * hours).await.unwrap();

        assert_eq!(runs(&trace), Vec::from_iter((1..=hours).map(|hour| time(midnight) + HOUR * hour)));
    }
}

#[tokio::test]
async fn the_missed_policy_decides_what_a_pause_makes_up() {
    for (policy, hours, made_up) in
        [("skip", 10, 0), ("last", 10, 1), ("3", 10, 3), ("all", 10, 10), ("all", 5000, 1000)]
    {
        let (app, trace) = chiming(NEW_YEAR, &format!("every: 1h, missed: {policy}")).await.unwrap();
        app.drain().await.unwrap();
        app.messenger().pause("scheduler_default").await.unwrap();
        app.advance(HOUR * hours + HOUR / 2).await.unwrap();

        app.messenger().resume("scheduler_default").await.unwrap();
        app.advance(HOUR / 2).await.unwrap();

        let expected = (hours + 1 - made_up..=hours + 1).map(|hour| time(NEW_YEAR) + HOUR * hour);
        assert_eq!(runs(&trace), Vec::from_iter(expected), "{policy}");
    }
}

#[tokio::test]
async fn a_function_may_have_several_triggers_and_another_transport() {
    let (trace, builder) = (Trace::default(), TestMessenger::builder().only(rounds).start_at(time(NEW_YEAR)));
    let app = builder
        .config_text("transports: { async: 'doctrine://default' }")
        .provide(trace.clone())
        .build()
        .await
        .unwrap();

    app.advance(HOUR * 24).await.unwrap();

    assert_eq!(trace.take(), ["09 scheduler_office", "10 scheduler_office", "15 scheduler_office", "17 async"]);
}

#[tokio::test]
async fn jitter_delays_each_run_within_its_bound() {
    let (app, trace) = chiming(NEW_YEAR, "cron: '@hourly', jitter: 10m").await.unwrap();
    app.advance(HOUR - seconds(1)).await.unwrap();

    let mut minutes = Vec::new();
    for minute in 0..60 * 20 {
        app.advance(seconds(60)).await.unwrap();
        minutes.extend(trace.take().iter().map(|_| minute % 60));
    }

    assert_eq!(minutes.len(), 20);
    assert!(
        minutes.iter().all(|minute| *minute <= 10) && minutes.iter().any(|minute| *minute != minutes[0]),
        "{minutes:?}"
    );
}

#[tokio::test]
async fn a_recurring_message_is_added_replaced_and_removed_and_follows_its_route() {
    let yaml = "{ schedules: { default: ~ }, transports: { bells: 'doctrine://default' }, routing: { Chime: bells } }";
    let (app, trace) = starting(NEW_YEAR, yaml).await.unwrap();
    let hourly = |tone: &str| RecurringMessage::every("bell", "1h", Chime { tone: tone.into() });

    app.messenger().schedule("default", hourly(" ding")).await.unwrap();
    app.advance(HOUR + HOUR / 2).await.unwrap();
    app.messenger().schedule("default", hourly(" dong")).await.unwrap();
    app.advance(HOUR).await.unwrap();
    assert!(app.messenger().unschedule("default", "bell").await.unwrap());
    app.advance(HOUR * 5).await.unwrap();

    assert_eq!(trace.take(), ["2027-01-01T01:00:00Z ding", "2027-01-01T02:00:00Z dong"]);
    assert_eq!(app.sent::<Chime>("bells").len(), 2);
    assert!(!app.messenger().unschedule("default", "bell").await.unwrap());
    assert_has!(app.messenger().schedule("defalt", hourly("")).await.unwrap_err(), "did you mean `default`");
    assert_has!(app.messenger().schedule("default", hourly("").transport("bels")).await.unwrap_err(), "`bells`");
    assert_has!(app.messenger().schedule("default", hourly("").timezone("Mars")).await.unwrap_err(), "time zone");
}

#[tokio::test]
async fn a_wrong_recurring_message_is_reported_at_its_key() {
    for (keys, expected) in [
        ("cron: '0 0 31 2 *'", "ctx.cron: no date matches"),
        ("cron: '*/90 * * * *'", "ctx.cron: a step of 90"),
        ("every: soon", "ctx.every: expected an interval"),
        ("every: 1h, cron: '@daily'", "either `cron` or `every`"),
        ("every: 1h, timezone: Berlin", "ctx.timezone: unknown time zone"),
        ("every: 1h, from: 03/04/2027", "ctx.from: expected the year first"),
        ("every: 1h, from: 2027-02-01, until: 2027-01-01", "ctx.until: no run"),
        ("every: 1h, missed: some", "ctx.missed: expected `skip`"),
        ("every: 1h, body: { tone: [1] }", "ctx.body: not a valid `Chime`"),
        ("evry: 1h", "did you mean `every`"),
    ] {
        assert_has!(chiming(NEW_YEAR, keys).await.err().expect(keys), "messenger.yaml:1", expected);
    }
}

#[tokio::test]
async fn a_recurring_message_whose_adding_was_cancelled_midway_runs() {
    let (app, trace) = starting(NEW_YEAR, "schedules: { default: ~ }").await.unwrap();
    app.drain().await.unwrap();
    let hourly = RecurringMessage::every("bell", "1h", Chime { tone: String::new() });

    assert!(futures_util::FutureExt::now_or_never(app.messenger().schedule("default", hourly)).is_none());
    tokio::task::yield_now().await;
    for _ in 0..3 {
        app.advance(HOUR / 2).await.unwrap();
    }

    assert_eq!(trace.take(), ["2027-01-01T01:00:00Z"]);
}

#[tokio::test]
async fn the_clock_can_be_advanced_to_its_end() {
    let (app, _) = chiming(NEW_YEAR, "every: 1h, until: 2027-01-01T02:30:00Z").await.unwrap();

    assert_eq!(app.advance(std::time::Duration::MAX).await.unwrap(), 2);
}
