//! `messenger.yaml` and `.env`.

use crate::support::*;

#[derive(Message, Serialize, Deserialize)]
struct ReindexProduct {
    product_id: u64,
}

#[message_handler]
async fn reindex(_: &ReindexProduct) -> HandlerResult {
    Err("the index is down".into())
}

const SYMFONY: &str = r"framework:
    messenger:
        failure_transport: failed
        transports:
            async:
                dsn: '%env(MESSENGER_TRANSPORT_DSN)%'
                retry_strategy: { max_retries: 3, delay: 1000, multiplier: 2 }
            failed: 'doctrine://default?queue_name=failed'
        routing:
            App\Message\ReindexProduct: async
";

async fn error_of(yaml: &str) -> String {
    Messenger::builder().config_text(yaml).build().await.unwrap_err().to_string()
}

/// Reads a value through the name of the only bus that it may be.
async fn assert_means(app: &App, expression: &str, parameters: &str, expected: &str) {
    app.write(
        "messenger.yaml",
        format!("parameters: {{ {parameters} }}\nbuses: {{ '{expected}': ~ }}\ndefault_bus: '{expression}'"),
    );
    let built = app.builder().build().await;
    assert!(built.is_ok(), "{expression}: {built:?}");
}

#[tokio::test]
async fn retries_come_after_one_two_and_four_seconds_however_the_file_is_saved() {
    let bare: String =
        SYMFONY.lines().skip(2).map(|line| format!("{}\n", &line[8..].replace(r"App\Message\", ""))).collect();
    let windows = format!("\u{feff}\r\n# café\r\n{}", SYMFONY.replace('\n', "  \r\n\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in
        [SYMFONY.into(), SYMFONY.replace("max_retries", "max-retries").into(), bare.into(), windows.into_bytes(), utf16]
    {
        let folder = App::with_file(file);
        let app = TestMessenger::builder()
            .only(reindex)
            .config_file(folder.folder().join("messenger.yaml"))
            .build()
            .await
            .unwrap();

        app.bus().dispatch(ReindexProduct { product_id: 1 }).await.unwrap();

        for (wait, deliveries) in [(0, 1), (999, 0), (1, 1), (1999, 0), (1, 1), (3999, 0), (1, 1), (60_000, 0)] {
            assert_eq!(app.advance(millis(wait)).await.unwrap(), deliveries);
        }
        assert_eq!(app.failed()[0].message::<ReindexProduct>().unwrap().product_id, 1);
    }
}

#[tokio::test]
async fn doctrine_default_is_the_database_url_of_the_env_file() {
    let app = App::with_file(SYMFONY);
    app.write(".env", "\u{feff}MESSENGER_TRANSPORT_DSN=doctrine://default\r\nDATABASE_URL=\"sqlite:///%kernel.project_dir%/var/data.db\"\r\n");

    app.messenger().await.bus().dispatch(ReindexProduct { product_id: 1 }).await.unwrap();

    assert!(app.folder().join("var/data.db").exists());
}

#[tokio::test]
async fn env_files_are_layered_as_in_symfony() {
    let app = App::with_file("");
    app.write(".env", "A=base\nB=base\nC=base\nD=base\nPATH=file\nAPP_ENV=dev");
    app.write(".env.local", "B=local\nC=local\nD=local\nAPP_ENV=prod");
    app.write(".env.prod", "C=prod\nD=prod");
    app.write(".env.prod.local", "D=${B}-${UNSET:-own}");

    assert_means(&app, "%env(A)% %env(B)% %env(C)% %env(D)%", "", "base local prod local-own").await;
    assert_means(&app, "%env(PATH)%", "", &std::env::var("PATH").unwrap()).await;
    app.write(".env", "B=base\nAPP_ENV=test");
    assert_means(&app, "%env(B)% %kernel.environment%", "", "base test").await;
}

#[tokio::test]
async fn placeholders_and_processors_mean_what_they_do_in_symfony() {
    let app = App::with_file("");
    app.write("secret", "s3\n");
    let env = r#"EMPTY=
        N=" 7.9 "
        CFG='{"db":{"port":5432}}'
        URL=amqp://me:p%40ss@broker:5673/vhost?a=1&b=two
        LIST='a,"b,c"'
        CODED=aGk_Pg
        REF=%name%!"#;
    app.write(".env", format!("{env}\nFILE={}", app.folder().join("secret").display()));
    let parameters = "name: shop, nested: '%name%-%env(int:N)%', env(UNSET): fallback";

    for (expression, expected) in [
        ("%nested% 100%% /%2f/x", "shop-7 100% /%2f/x"),
        ("%env(UNSET)% %env(default:name:EMPTY)% [%env(default::MISSING)%]", "fallback shop []"),
        ("%env(REF)% %env(resolve:REF)%", "%name%! shop!"),
        ("%env(int:key:port:key:db:json:CFG)% %env(float:N)%", "5432 7.9"),
        ("%env(bool:N)% %env(not:EMPTY)% %env(bool:URL)% %env(defined:MISSING)%", "true true false false"),
        ("%env(key:pass:url:URL)% %env(key:path:url:URL)% %env(key:b:query_string:URL)%", "p@ss vhost two"),
        ("%env(key:1:csv:LIST)% %env(base64:CODED)% %env(urlencode:string:LIST)%", "b,c hi?> a%2C%22b%2Cc%22"),
        ("<%env(trim:file:FILE)%>", "<s3>"),
    ] {
        assert_means(&app, expression, parameters, expected).await;
    }
}

#[tokio::test]
async fn an_environments_block_merges_over_the_base() {
    let yaml = "
parameters: { amqp_options: { exchange: { type: direct } } }
x-shared: &shared { retry_strategy: { max_retries: 1, delay: 10 } }
transports:
  async: { <<: *shared, dsn: '%env(NEVER_SET)%', options: '%amqp_options%' }
  other: 'in-memory://'
routing: { ReindexProduct: other }
when@prod: { transports: { async: { retry_strategy: { max_retries: 9 } } } }
when@test:
  transports: { async: { retry_strategy: { delay: 2s } } }
  routing: { ReindexProduct: async }
when@dev: { transports: { async: 'test://' } }
";
    Messenger::builder().config_text(yaml).build().await.unwrap();
    let app = TestMessenger::builder().only(reindex).config_text(yaml).build().await.unwrap();

    app.bus().dispatch(ReindexProduct { product_id: 1 }).await.unwrap();

    assert_eq!((app.sent::<ReindexProduct>("async").len(), app.sent::<ReindexProduct>("other").len()), (1, 0));
    assert_eq!((app.advance(millis(1999)).await.unwrap(), app.advance(millis(60_000)).await.unwrap()), (1, 1));
}

#[tokio::test]
async fn a_bus_without_default_middleware_runs_only_its_list() {
    let yaml = "buses: { query: { default_middleware: false, middleware: [router_context, { id: handle_message }] } }
reset_on_message: true
transports: { async: 'in-memory://' }
routing: { ReindexProduct: async }";
    let bus = Messenger::builder().config_text(yaml).build().await.unwrap().bus();

    assert_has!(bus.dispatch(ReindexProduct { product_id: 1 }).await.unwrap_err(), "the index is down");
    assert_has!(bus.dispatch(ReindexProduct { product_id: 1 }).via("async").await.unwrap_err(), "no `send_message`");
}

#[tokio::test]
async fn a_mistake_is_named_with_its_line_and_path() {
    let misspelt = error_of(&SYMFONY.replace("max_retries", "max_retry")).await;
    assert_eq!(
        misspelt,
        "messenger.yaml:7: framework.messenger.transports.async.retry_strategy.max_retry: unknown key `max_retry`; did you mean `max_retries`?"
    );
    assert_has!(
        error_of(SYMFONY).await,
        ":6: framework.messenger.transports.async.dsn",
        "MESSENGER_TRANSPORT_DSN is not set"
    );

    for (yaml, advice) in [
        ("framework:\n  mesenger: {}", ":2: framework.mesenger: unknown key `mesenger`; did you mean `messenger`?"),
        ("framework:\n  messenger: ~\n  routing: {}", ":3: framework.routing: this key belongs under `messenger`"),
        ("transport: {}", "did you mean `transports`?"),
        ("transports:\n\tasync: x", "spaces, not tabs"),
        ("transports:\n\u{a0}\u{a0}async: 'sync://'", "line 2 has a no-break space"),
        ("transports:\n  a:\u{a0}'sync://'\n  b: 'sync://'", "line 2 has a no-break space"),
        ("routing:\n  *: async", "quote any key or value"),
        ("transports:\n  async: %env(DSN)%", "quote any key or value"),
        ("transports:\n  a: 'sync://'\n  a: 'sync://'", "duplicate entry"),
        ("transports: { a: !php/const App::DSN }", "`!php/const`"),
        ("transports: { a: { serializer: json } }", "needs a `dsn`"),
        ("transports: { a: 'sqlit://x.db' }", "did you mean `sqlite`?"),
        ("transports: { a: 'sqlite::memory:' }", "use `in-memory://`"),
        ("transports: { a: 'doctrine://default' }", "needs the variable DATABASE_URL"),
        ("transports: { a: 'sqlite://x.db?table_name=a;drop' }", "letters, digits and underscores"),
        (
            "transports:\n  a:\n    dsn: 'sqlite://x.db'\n    options:\n      queue_nam: a",
            ":5: transports.a.options.queue_nam: unknown option",
        ),
        ("transports: { a: { dsn: 'sync://', retry_strategy: { multiplier: 0.5 } } }", "a number from 1"),
        ("transports: { a: { dsn: 'sync://', retry_strategy: { delay: -1 } } }", "a number of milliseconds"),
        ("transports: { a: { dsn: 'sync://', retry_strategy: { service: x, delay: 1 } } }", "beside `service`"),
        ("transports: { a: { dsn: 'in-memory://', serializer: jsno } }", "did you mean `json`?"),
        (
            "failure_transport: faild\ntransports: { failed: 'in-memory://' }",
            ":1: failure_transport: unknown transport `faild`",
        ),
        ("failure_transport: b\ntransports: { a: 'sqlite://x.db', b: 'sqlite://./x.db' }", "its own `queue_name`"),
        ("buses: { a: ~, b: ~ }", "set `default_bus`"),
        (
            "buses:\n  a:\n    middleware:\n      - validation\n      - audti",
            ":5: buses.a.middleware.1: unknown middleware `audti`",
        ),
        ("when@dev:\n  buses:\n    a: { midleware: [] }", ":3: when@dev.buses.a.midleware"),
        ("parameters: { a: '%b%', b: '%a%' }\ndefault_bus: '%a%'", "refers to itself"),
        ("default_bus: '%env(itn:PATH)%'", "did you mean `int`?"),
    ] {
        assert_has!(error_of(yaml).await, advice);
    }
}

#[tokio::test]
async fn a_file_that_grows_without_bound_is_refused() {
    let parameters: String =
        (1..30).map(|level| format!("  p{level}: '{}'\n", format!("%p{}%", level - 1).repeat(9))).collect();
    assert_has!(error_of(&format!("parameters:\n  p0: ''\n{parameters}default_bus: '%p29%'")).await, "limit of 16 MiB");

    let anchors: String =
        (1..30).map(|level| format!("x-{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9))).collect();
    assert_has!(error_of(&format!("x-0: &a0 x\n{anchors}")).await, "limit");
    assert_has!(error_of(&format!("routing: {}{}", "[".repeat(500), "]".repeat(500))).await, "limit");
    assert_has!(App::with_file("#".repeat(2 << 20)).builder().build().await.unwrap_err(), "limit of 1 MiB");
}
