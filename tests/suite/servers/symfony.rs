//! Live queues shared with Symfony Messenger, which `symfony_peer.php` runs.

use std::time::SystemTime;

use crate::support::*;

on_backends!(with_php:
    rust_handles_what_php_sends,
    php_handles_what_rust_sends,
    retries_and_failures_cross_in_both_directions,
    both_drain_one_queue_and_repeat_nothing,
);
on_backends!(sql: lint_sees_rows_in_symfonys_table_and_lists_phps_classes, the_largest_message_fits_symfonys_table);

#[derive(Message, Serialize, Deserialize)]
struct Nothing;

#[message_handler]
async fn nothing(_: &Nothing, ledger: Inject<Ledger>) {
    ledger.note("nothing", 0, None);
}

struct Shop {
    app: App,
    dsns: [String; 2],
}

impl Shop {
    fn on(backend: Backend) -> Self {
        let (url, prefix) = (backend.url(), &backend.prefix);
        let dsns = ["async", "other"].map(|queue| match backend.name {
            "classic" => format!("{url}/{prefix}.{queue}?delay[exchange_name]={prefix}"),
            "redis" => format!("{url}/{prefix}.{queue}"),
            _ => format!("doctrine://default?queue_name={queue}"),
        });
        let app = App::on(backend);
        app.write(".env", format!("DATABASE_URL={}", app.backend.url()));
        let [main, failed] = &dsns;
        let yaml = format!(
            r"framework:
  messenger:
    serializer: {{ default_serializer: messenger.transport.symfony_serializer }}
    failure_transport: failed
    transports:
      async: {{ dsn: '{main}', retry_strategy: {{ max_retries: 2, delay: 10 }} }}
      failed: '{failed}'
    routing: {{ App\Message\Job: async, App\Message\Nothing: async, App\Message\OnlyInPhp: async }}"
        );
        app.write("messenger.yaml", yaml);
        Self { app, dsns }
    }

    fn php(&self, arguments: &[&str]) -> Process {
        let (script, [main, failed]) = (concat!(env!("CARGO_MANIFEST_DIR"), "/symfony_peer.php"), &self.dsns);
        let database = self.app.backend.url().replace("sqlite://", "sqlite:///");
        std::fs::create_dir_all(
            database
                .strip_prefix("sqlite:///")
                .map_or(self.app.folder(), |file| std::path::Path::new(file).parent().unwrap()),
        )
        .unwrap();
        Process::spawn(self.app.command("/usr/bin/php", &[&[script, &database, main, failed], arguments].concat()))
    }

    async fn php_sends(&self, messages: impl IntoIterator<Item = Value>) {
        let lines: String = messages.into_iter().map(|message| format!("{message}\n")).collect();
        self.php(&["send"]).finish_with_input(lines).await.ok();
    }

    async fn php_receives(&self, transport: &str, count: usize) -> Vec<Value> {
        let output = self.php(&[transport, &count.to_string()]).finish().await.ok().stdout;
        output.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{output}"))).collect()
    }
}

const TEXT: &str = "Grüße 🦀 a/b \"q\"";

async fn rust_handles_what_php_sends(backend: Backend) {
    let shop = Shop::on(backend);
    let messages = [
        json!(["Job", { "id": 1 }, 0]),
        json!(["Job", { "id": 2, "text": TEXT }, 0]),
        json!(["Nothing", {}, 0]),
        json!(["Job", { "id": 3 }, 1000]),
    ];
    shop.php_sends(messages).await;
    let (ledger, messenger) = (&shop.app.ledger, shop.app.messenger().await);

    messenger
        .worker(["async"])
        .concurrency(1)
        .run_until(async { tokio::join!(ledger.has(3, "done"), ledger.has(1, "nothing")) })
        .await
        .unwrap();

    let done = ledger.envelopes("done");
    assert_eq!((ledger.ids("done"), &*done[1].message::<Job>().unwrap().text), (vec![1, 2, 3], TEXT));
    assert_eq!(done[2].last(), Some(&DelayStamp::new(millis(1000))));
}

async fn php_handles_what_rust_sends(backend: Backend) {
    let shop = Shop::on(backend);
    let (bus, due) = (
        shop.app.dispatch([Job::new(1), Job { text: TEXT.into(), ..Job::new(2) }]).await.bus(),
        SystemTime::now() + millis(700),
    );
    bus.dispatch(Nothing).metadata("only", "ours").await.unwrap();
    bus.dispatch(Job::new(3)).at(due).await.unwrap();
    assert_has!(bus.dispatch(Add::to(1)).via("async").await.unwrap_err(), "it has no class");
    assert_has!(bus.dispatch(Job::new(4)).priority(1).await.unwrap_err(), "no priorities");

    let mut received = shop.php_receives("async", 4).await;

    received.sort_by_key(|attempt| attempt["message"]["id"].as_u64());
    assert_eq!(
        (&received[0]["class"], &received[2]["message"]["text"]),
        (&json!(r"App\Message\Nothing"), &json!(TEXT))
    );
    assert!(received[3]["at"].as_f64() >= Some(due.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64()));
}

async fn retries_and_failures_cross_in_both_directions(backend: Backend) {
    let shop = Shop::on(backend);
    let app = &shop.app;
    shop.php_sends([json!(["Job", { "id": 1, "act": { "fail": 99 } }, 0])]).await;

    // PHP, Rust and PHP each fail once, and PHP parks it.
    shop.php_receives("async", 1).await;
    let messenger = app.messenger().await;
    messenger.worker(["async"]).limit(1).run().await.unwrap();
    let seen = &app.ledger.envelopes("start")[0];
    assert_eq!((seen.retry_count(), &*seen.last::<ErrorDetailsStamp>().unwrap().message), (1, "PHP failed"));
    let [third] = &shop.php_receives("async", 1).await[..] else { panic!() };
    assert_eq!((&third["retries"], &third["groups"]), (&json!(2), &json!(["kept"])));
    assert_has!(third["error"], "attempt 1 failed");

    let [failed] = &app.failed().await[..] else { panic!("expected PHP's record") };
    assert_eq!(
        (&failed["transport"], &failed["attempts"], &failed["error"]),
        (&json!("async"), &json!(3), &json!("PHP failed"))
    );
    assert_eq!(app.json(&format!("failed:retry {}", failed["id"].as_str().unwrap())).await, json!({ "retried": 1 }));

    // Rust spends all the fresh retries, and parks it.
    messenger.worker(["async"]).limit(3).run().await.unwrap();
    let [parked] = &shop.php_receives("failed", 1).await[..] else { panic!() };
    assert_eq!(
        (&parked["from"], &parked["retries"], &parked["groups"]),
        (&json!("async"), &json!(0), &json!(["kept"]))
    );
    assert_has!(parked["error"], "attempt 2 failed");
}

async fn both_drain_one_queue_and_repeat_nothing(backend: Backend) {
    let shop = Shop::on(backend);
    let messenger = shop.app.dispatch((0..600).map(Job::new)).await;
    let php = shop.php(&["async", "300"]);
    shop.app.ledger.until(|| !php.stdout().is_empty()).await;

    messenger.worker(["async"]).concurrency(2).limit(300).run().await.unwrap();

    let by_php = php.finish().await.ok().stdout;
    let mut all = shop.app.ledger.ids("done");
    all.extend(
        by_php.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["message"]["id"].as_u64().unwrap()),
    );
    all.sort_unstable();
    assert_eq!(all, range(600));
}

async fn lint_sees_rows_in_symfonys_table_and_lists_phps_classes(backend: Backend) {
    let Shop { app, .. } = Shop::on(backend);
    app.dispatch([Job::new(1)]).await;
    assert_has!(app.run("lint").await.stdout, r"`App\Message\OnlyInPhp` matches no message here");

    app.write("messenger.yaml", r"{ serializer: symfony, transports: { async: 'doctrine://default' }, routing: { App\Message\SendInvoyce: async } }");
    assert_has!(app.run("lint").await.fails(2), "did you mean `SendInvoice`?");

    app.write("messenger.yaml", "transports: { async: 'doctrine://default?queue_name=async' }");
    assert_has!(app.run("lint --connect").await.stdout, "`messenger_messages` has rows for this queue");
}

async fn the_largest_message_fits_symfonys_table(backend: Backend) {
    let Shop { app, .. } = Shop::on(backend);

    let messenger = app.dispatch([Job { text: "x".repeat((8 << 20) - 40), ..Job::doing(1, Act::Succeed) }]).await;
    drain(&messenger).await;

    assert_eq!(app.ledger.ids("done"), [1]);
}
