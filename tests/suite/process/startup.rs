//! Mistakes that stop a program before it touches a queue.

use crate::support::*;

async fn run(app: &App, program: &str, arguments: &[&str]) -> Finished {
    Process::spawn(app.command(program, arguments)).finish().await
}

#[tokio::test]
async fn a_crate_that_is_never_named_is_reported_by_its_message() {
    let app = App::with_file("{ transports: { async: 'in-memory://' }, routing: { Job: async } }");

    let error = run(&app, env!("CARGO_BIN_EXE_unlinked"), &["consume"]).await.fails(2);

    assert_has!(error, "unknown message `Job`", "crates = [name]");
}

#[tokio::test]
async fn two_types_of_one_name_are_reported_with_both_places() {
    let error = run(&App::with_file(""), env!("CARGO_BIN_EXE_clash"), &["debug"]).await.fails(2);

    assert_has!(error, "two messages are named `Job`", "clash.rs:5", "tests/src/lib.rs:");
}

#[tokio::test]
async fn a_routed_message_with_no_handler_stops_lint_and_its_worker() {
    let app = App::with(Backend::memory(), "routing: { SendInvoice: other }");

    for command in ["lint", "consume other"] {
        assert_has!(app.run(command).await.fails(2), "`SendInvoice` is routed to `other`, but has no handler");
    }
    app.run("consume async --stop-when-empty").await.ok();
}

#[tokio::test]
async fn a_missing_service_stops_the_worker_that_needs_it() {
    for (how, transport) in [
        ("routing: { NeedsMailer: other }", "other"),
        ("transports: { other: { message_type: NeedsMailer } }", "other"),
        ("schedules: { mail: { send: { every: 1h, message: NeedsMailer } } }", "scheduler_mail"),
    ] {
        let app = App::with(Backend::sqlite(), how);

        let error = app.run(&format!("consume {transport} --stop-when-empty")).await.fails(2);

        assert_has!(error, "handler `mail`", "Inject<fixture::Mailer>", "Provided: `msgq_tests::ledger::Ledger`");
        app.run("consume async --stop-when-empty").await.ok();
    }
}

#[tokio::test]
async fn settings_that_would_mislead_are_refused() {
    for (overrides, advice) in [
        (
            "transports: { async_failed: 'in-memory://' }, routing: { SendInvoice: async_failed }",
            "set `failure_transport`",
        ),
        ("transports: { other: 'amqp://localhost?cacert=ca.pem' }", "write `amqps://`"),
        ("transports: { other: 'amqps://localhost?cert=both.pem' }", "go together"),
        ("transports: { scheduler_default: 'schedule://default?redeliver_timeout=600' }", "takes no options"),
        ("transports: { scheduler_default: { dsn: 'schedule://default', options: { a: 1 } } }", "takes no options"),
    ] {
        assert_has!(App::with(Backend::sqlite(), overrides).run("debug").await.fails(2), advice);
    }
}

#[tokio::test]
async fn a_schedule_with_no_store_says_what_to_set() {
    let app = App::with_file("transports: { async: 'in-memory://' }");

    assert_has!(app.run("consume scheduler_default").await.fails(2), "`nightly` needs a store", "store: 'sqlite://");
}

#[tokio::test]
async fn the_file_is_found_by_flag_then_variable_then_usual_path() {
    let app = App::with_file("");
    std::fs::remove_file(app.folder().join("messenger.yaml")).unwrap();
    assert_has!(app.run("debug").await.fails(2), "found neither messenger.yaml");
    assert_has!(app.run("debug --config gone.yaml").await.fails(2), "cannot read gone.yaml");

    app.write("config/packages/messenger.yaml", "buses: { usual: ~ }");
    app.write("named.yaml", "buses: { named: ~ }");
    assert_eq!(app.json("debug").await["buses"][0]["name"], "usual");
    assert_eq!(app.json("debug --config named.yaml").await["buses"][0]["name"], "named");
    let mut command = app.command(env!("CARGO_BIN_EXE_fixture"), &["debug:messenger"]);
    command.env("MSGQ_CONFIG", "named.yaml");
    assert_has!(Process::spawn(command).finish().await.ok().stdout, "named (default)");
}

#[tokio::test]
async fn no_part_of_a_password_is_shown() {
    const PASSWORD: &str = "Zq9@Xk7/Vw5#Jm3%Tb1%Rn8?Hs6=Lp4";
    let mut files = vec![
        format!("transports: {{ async: 'postgres://app:{PASSWORD}@db/shop' }}"),
        format!("transports: {{ async: 'app:{PASSWORD}@db/shop' }}"),
        format!("transports: {{ async: ['amqp://app:{PASSWORD}@db'] }}"),
        format!("transports: {{ 'amqp://app:{PASSWORD}@db' }}"),
        format!("transports: 'amqp://app:{PASSWORD}@db'"),
        format!("transports:\n  async: 'amqp://app:{PASSWORD}@db\n  other: [\n"),
        format!("transports:\n  async: !!int amqp://app:{PASSWORD}@db"),
        format!("transports:\n  async: {{ dsn: 'sync://', concurrency: '{PASSWORD}' }}"),
        format!("transports:\n  async: {{ 'dsn:amqp://app:{PASSWORD}@db' }}"),
        format!("failure_transport: 'amqp://app:{}@db'", PASSWORD.replace('%', "%%")),
        "transports: { async: 'amqp://app:Zq9Xk7' }".into(),
        "transports: { async: 'nope://app:Zq9@Xk7@db?password=Vw5' }".into(),
    ];
    files.extend(
        ["%env(SECRET)%", "%env(int:SECRET)%", "%env(json:SECRET)%", "%env(resolve:SECRET)%", "doctrine://default"]
            .map(|dsn| format!("transports: {{ async: '{dsn}' }}")),
    );
    let secret = format!("'postgres://app:{PASSWORD}@db/shop'");
    let good = format!("SECRET={secret}\nDATABASE_URL={secret}\n");
    let cases = files
        .into_iter()
        .map(|yaml| (yaml, good.clone()))
        .chain([(String::new(), format!("SECRET={secret} and more"))]);

    for (yaml, env) in cases {
        let app = App::with_file(&yaml);
        app.write(".env", env);
        let Finished { status, stdout, stderr } = app.run("lint --format json").await;
        assert_eq!(status, Some(2), "{yaml}");
        for part in PASSWORD.split(|c: char| !c.is_alphanumeric()) {
            assert!(!stdout.contains(part) && !stderr.contains(part), "{yaml}\n{stderr}");
        }
    }
}
