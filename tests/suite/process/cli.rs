//! The commands.

use crate::support::*;

on_backends!(durable:
    stats_counts_ready_delayed_and_running_messages,
    failed_messages_can_be_filtered_retried_and_removed,
    thousands_of_failures_are_retried_in_their_order,
    listings_at_the_same_time_each_see_every_failure,
    scattered_failures_stay_removed,
    retries_at_the_same_time_send_each_message_once,
    without_auto_setup_no_table_is_created_until_asked,
);

async fn stats_counts_ready_delayed_and_running_messages(backend: Backend) {
    let app = App::on(backend);
    app.run(r#"dispatch Job {"id":0,"act":"wait"}"#).await.ok();
    app.run(r#"dispatch Job {"id":1} --delay 1h"#).await.ok();
    app.run(r#"dispatch Job {"id":2} --delay 2h"#).await.ok();
    app.run_with_input("messenger:dispatch Job", "{\"id\":3}\n{\"id\":4}\n{\"id\":5}").await.ok();
    let _worker = app.spawn("messenger:consume async --concurrency 1 --no-reset --keepalive=5 -n --no-debug -vv");
    app.ledger.has(1, "start").await;

    assert_eq!(app.counts("async").await, app.visible([3, 2, 1]));
    let age = app.json("stats").await["transports"]["async"]["oldest_age_ms"].as_u64();
    assert!(if app.backend.is_amqp() { age.is_none() } else { age > Some(0) });
    assert_has!(app.run("messenger:stats").await.ok().stdout, "In flight", "async_failed");
    assert_has!(app.run("stats asnyc").await.fails(2), "did you mean `async`?");
}

async fn failed_messages_can_be_filtered_retried_and_removed(backend: Backend) {
    let app = App::on(backend);
    let job = |(id, text): (u64, &str)| Job { text: text.into(), ..Job::doing(id, Act::Refuse) };
    drain(&app.dispatch([(0, " Timeout"), (1, " \x1b[31m"), (2, " timeout"), (3, "")].map(job)).await).await;
    let ids: Vec<_> = app.ledger.envelopes("parked").iter().map(|parked| parked.id().to_string()).collect();
    let count = async |filter: &str| app.json(&format!("failed:show {filter}")).await.as_array().unwrap().len();

    assert_eq!(
        app.json(&format!("failed:show {}", ids[1])).await[0]["error"],
        "handler `run_job` failed: refused \x1b[31m"
    );
    assert!(!app.run("failed:show").await.ok().stdout.contains('\x1b'));
    assert_eq!(app.json("failed:show --stats").await, json!([{ "type": "Job", "count": 4 }]));
    assert_eq!(count("--max 3").await, 3);
    assert_eq!(count("--error TIMEOUT --class-filter App\\Job --failed-after 2020-01-01").await, 2);
    assert_eq!(count("--class-filter Other").await + count("--failed-before 2020-01-01").await, 0);

    assert_has!(app.run("failed:remove --all").await.fails(2), "--force");
    assert_has!(app.run("failed:remove --force --error=").await.fails(2), "--error");
    assert_has!(app.run("failed:retry --force").await.fails(2), "--all");
    assert_eq!(app.json(&format!("failed:remove {} --force", ids[3])).await, json!({ "removed": 1 }));
    assert_has!(app.run(&format!("failed:retry {}", ids[3])).await.fails(1), "no failed message has the id");
    assert_eq!(app.json("failed:retry --all --error timeout --force").await, json!({ "retried": 2 }));

    app.ledger.open_gate();
    drain(&app.messenger().await).await;
    assert_eq!(app.ledger.ids("done"), [0, 2]);
    assert_eq!(app.failed().await[0]["id"], ids[1]);
}

async fn thousands_of_failures_are_retried_in_their_order(backend: Backend) {
    let app = App::on(backend);
    let messenger = app.dispatch((0..2500).map(|id| Job::doing(id, Act::Refuse))).await;
    drain(&messenger).await;

    assert_eq!(app.json("failed:retry --all --force").await, json!({ "retried": 2500 }));

    app.ledger.open_gate();
    drain(&messenger).await;
    assert_eq!(app.ledger.ids("done"), range(2500));
}

async fn without_auto_setup_no_table_is_created_until_asked(backend: Backend) {
    let app = App::with(backend, "store: ~, transports: { async: { options: { auto_setup: false } } }");
    let dump = app.run("setup-transports async --dump-sql").await.ok().stdout;
    assert_eq!(dump.contains("CREATE TABLE IF NOT EXISTS"), app.backend.prefix.is_empty());
    assert_has!(app.run("consume async").await.fails(2), "run `setup-transports`");

    for _ in 0..2 {
        app.run("setup-transports").await.ok();
        app.run(r#"dispatch Job {"id":1}"#).await.ok();
    }

    assert_eq!(app.counts("async").await, [2, 0, 0]);
}

#[tokio::test]
async fn bulk_dispatch_says_where_it_stopped_and_what_is_stored() {
    let app = App::with(Backend::sqlite(), "transports: { async: { max_message_size: 100 } }");
    let good = "{\"id\":1}\n".repeat(5000);

    let broken = app.run_with_input("dispatch Job", format!("{good}\n{{\"id\":\"hunter2\"}}\n{good}")).await.fails(1);
    assert_has!(broken, "line 5002", "5000 messages stored", "expected u64");
    assert!(!broken.contains("hunter2"));

    let oversize = format!("{good}{{\"id\":1,\"text\":\"{}\"}}\n{good}", "x".repeat(100));
    assert_has!(
        app.run_with_input("dispatch Job", oversize).await.fails(1),
        "line 5001",
        "5000 messages stored",
        "max_message_size"
    );
    assert_eq!(app.counts("async").await, [10_000, 0, 0]);
}

#[tokio::test]
async fn lines_are_read_as_editors_save_them() {
    let app = App::on(Backend::sqlite());
    let text = "\u{feff}{\"id\":0,\"text\":\"é\"}\r\n\r\n  {\"id\":1,\"text\":\"é\"}  \r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();

    for input in [text.as_bytes(), &utf16] {
        assert_has!(app.run_with_input("dispatch Job", input).await.ok().stdout, "2 messages");
    }
    drain(&app.messenger().await).await;

    let texts: Vec<_> =
        app.ledger.envelopes("done").iter().map(|done| done.message::<Job>().unwrap().text.clone()).collect();
    assert_eq!(texts, ["é"; 4]);
}

#[tokio::test]
async fn mistakes_in_a_dispatch_are_named() {
    let app = App::on(Backend::memory());
    for (arguments, advice) in [
        ("Jbo {}", "did you mean `Job`?"),
        ("Job {", "EOF while parsing"),
        (r#"Job {"id":1} --via asnyc"#, "did you mean `async`?"),
        (r#"Job {"id":1} --bus events"#, "unknown bus `events`"),
        (r#"Job {"id":1} --delay soon"#, "expected a duration"),
        (r#"Job {"id":1} --at 01/02/2027"#, "year first"),
        ("NeedsMailer {} --delay 5s", "has no route"),
    ] {
        assert_has!(app.run(&format!("dispatch {arguments}")).await.fails(2), advice);
    }
}

#[tokio::test]
async fn debug_shows_routes_and_handlers_with_their_places() {
    let app = App::on(Backend::memory());

    let (text, report) = (app.run("debug").await.ok().stdout, app.json("debug").await);

    assert_has!(text, "handled at once", "run_job", "tests/src/bin/fixture.rs:");
    let job = report["messages"].as_array().unwrap().iter().find(|message| message["name"] == "Job").unwrap();
    assert_eq!(
        (&job["name"], &job["transports"], &job["handlers"][0]["name"]),
        (&json!("Job"), &json!(["async"]), &json!("run_job"))
    );
}

#[tokio::test]
async fn debug_scheduler_lists_the_next_runs_across_a_clock_change() {
    let app = App::on(Backend::memory());

    for date in ["2027-03-27", "2027/03/27", "2027-03-27T01:00+01:00", "@1806105600"] {
        let tasks = app.json(&format!("debug:scheduler default --date {date} --count 3")).await;

        let next_runs = ["2027-03-27T02:30:00+01:00", "2027-03-28T03:00:00+02:00", "2027-03-29T02:30:00+02:00"];
        let trigger = "30 2 * * * (Europe/Berlin)";
        assert_eq!(
            tasks,
            json!([{ "name": "nightly", "schedule": "default", "trigger": trigger, "description": "At 02:30 (Europe/Berlin)", "last_run": null, "next_runs": next_runs }])
        );
    }
}

#[tokio::test]
async fn lint_warns_of_a_backend_that_is_not_durable_and_prints_the_schema() {
    let app = App::on(Backend::memory());

    let report: Value = serde_json::from_str(&app.run("lint --connect --format json").await.stdout).unwrap();
    let schema: Value = serde_json::from_str(&app.run("lint --schema").await.ok().stdout).unwrap();

    assert_has!(report["warnings"], "`async`: it is not durable");
    for key in schema["$defs"]["transport"]["properties"].as_object().unwrap().keys() {
        let app = App::with_file(format!("transports: {{ async: {{ {key}x: 1 }} }}"));
        assert_has!(app.builder().build().await.unwrap_err(), format!("did you mean `{key}`?"));
    }
}

#[tokio::test]
async fn the_commands_fit_into_another_command_line() {
    #[derive(clap::Parser)]
    enum Cli {
        #[command(subcommand)]
        Queue(msgq::cli::Command),
    }
    let app = App::on(Backend::sqlite());
    <Cli as clap::CommandFactory>::command().debug_assert();

    let Cli::Queue(command) = clap::Parser::parse_from(["shop", "queue", "dispatch", "Job", r#"{"id":1}"#]);

    assert_eq!(command.run(app.builder()).await, std::process::ExitCode::SUCCESS);
    assert_eq!(app.counts("async").await, [1, 0, 0]);
}

async fn listings_at_the_same_time_each_see_every_failure(backend: Backend) {
    let app = App::on(backend);
    drain(&app.dispatch((0..300).map(|id| Job::doing(id, Act::Refuse))).await).await;

    let listings = futures_util::future::join_all((0..3).map(|_| app.failed())).await;

    assert_eq!(Vec::from_iter(listings.iter().map(Vec::len)), [300; 3]);
}

async fn retries_at_the_same_time_send_each_message_once(backend: Backend) {
    let app = App::with(
        backend,
        "failure_transport: failed, transports: { failed: 'sqlite://%kernel.project_dir%/failed.db' }",
    );
    drain(&app.dispatch((0..600).map(|id| Job::doing(id, Act::Refuse))).await).await;

    futures_util::future::join_all((0..3).map(|_| app.json("failed:retry --all --force"))).await;

    assert_eq!(app.counts("async").await, [600, 0, 0]);
}

#[tokio::test]
#[ignore = "needs socat"]
async fn what_fails_while_a_removal_waits_for_its_answer_is_kept() {
    let app = App::on(Backend::sqlite());
    drain(&app.dispatch([Job::doing(0, Act::Refuse)]).await).await;
    let on_terminal = format!("EXEC:{} failed\\:remove --all,pty", env!("CARGO_BIN_EXE_fixture"));
    let removal = Process::spawn(app.command("socat", &["-t", "120", "-", &on_terminal]));
    while !removal.stderr().contains("Remove 1 message?") {
        tokio::time::sleep(millis(20)).await;
    }

    drain(&app.dispatch([Job::doing(1, Act::Refuse)]).await).await;
    removal.finish_with_input("y\n").await;

    let left = app.failed().await;
    assert_eq!(left.len(), 1);
    assert_has!(left[0]["body"].as_str().unwrap(), r#""id":1"#);
}

#[tokio::test]
async fn a_dispatch_to_memory_is_warned_of() {
    let stderr = async |backend| App::on(backend).run(r#"dispatch Job {"id":1}"#).await.ok().stderr;

    assert_has!(stderr(Backend::memory()).await, "`async` is in memory");
    assert_eq!(stderr(Backend::sqlite()).await, "");
}

async fn scattered_failures_stay_removed(backend: Backend) {
    let app = App::on(backend);
    let job = |id: u64| Job { text: [" even", " odd"][id as usize % 2].into(), ..Job::doing(id, Act::Refuse) };
    drain(&app.dispatch((0..250).map(job)).await).await;

    assert_eq!(app.json("failed:remove --error odd --force").await, json!({ "removed": 125 }));

    for _ in 0..3 {
        assert_eq!(app.failed().await.len(), 125);
    }
}
