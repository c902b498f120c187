//! Metrics, health, traces and logs.

use crate::support::*;

on_backends!(durable: a_trace_crosses_processes_and_retries);
on_backends!(server: a_worker_is_not_ready_while_its_backend_is_away);

async fn a_trace_crosses_processes_and_retries(backend: Backend) {
    let app = App::on(backend);
    app.write("traces", "");
    app.run(r#"dispatch Job {"id":1,"act":{"fail":1}}"#).await.ok();
    app.run("consume async --limit 2").await.ok();

    let traces = std::fs::read_to_string(app.folder().join("traces")).unwrap();
    let spans: Vec<Vec<_>> =
        traces.lines().filter(|line| line.contains(" Job ")).map(|line| line.splitn(4, ' ').collect()).collect();
    let [sent, failed, handled] = &spans[..] else { panic!("{traces}") };
    assert_has!(sent[3], "send Job Producer", "messaging.destination.name=async", "messaging.system=msgq");
    assert_has!(failed[3], "process Job Consumer Error");
    assert_has!(handled[3], "process Job Consumer Unset", "messaging.operation.type=process", "messaging.message.id=");
    assert!([failed, handled].iter().all(|span| span[0] == sent[0] && span[2] == sent[1]), "{traces}");
}

async fn a_worker_is_not_ready_while_its_backend_is_away(backend: Backend) {
    let (backend, proxy) = backend.behind_proxy().await;
    let app = App::on(backend);
    let (_worker, site) = app.serve("consume async").await;
    site.showing("/readyz", "ok").await;

    proxy.set(Network::Down);
    assert_eq!(site.showing("/readyz", "`async` is unreachable").await.status, 503);
    assert_eq!(site.get("/healthz", &[]).await.status, 200);
    site.showing("/metrics", r#"msgq_transport_up{transport="async"} 0"#).await;

    proxy.set(Network::Up);
    site.showing("/readyz", "ok").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn metrics_count_what_happened_with_bounded_labels() {
    let app = App::on(Backend::sqlite());
    let messenger = app.dispatch([Job::new(1), Job::doing(2, Act::Fail(2)), Job::doing(3, Act::Refuse)]).await;
    messenger.bus().dispatch(Job::new(4)).delay(seconds(3600)).await.unwrap();
    messenger.bus().dispatch(Raw { name: None, body: b"?".into() }).via("raw").await.unwrap();
    let (_worker, site) = app.serve("consume async").await;

    site.showing("/metrics", r#"msgq_messages_handled_total{transport="async",type="Job"} 2"#).await;
    let metrics =
        site.showing("/metrics", r#"msgq_queue_messages{transport="async_failed",state="ready"} 2"#).await.body;

    assert_has!(
        metrics,
        r#"msgq_messages_failed_total{transport="async",type="Job"} 3"#,
        r#"msgq_messages_failed_total{transport="async",type="unknown"} 1"#,
        r#"msgq_messages_retried_total{transport="async",type="Job"} 2"#,
        r#"msgq_handler_duration_seconds_count{transport="async",type="Job"} 5"#,
        r#"msgq_queue_wait_seconds_count{transport="async",type="Job"} 5"#,
        r#"msgq_queue_messages{transport="async",state="delayed"} 1"#,
        r#"le="+Inf""#,
        "msgq_queue_oldest_age_seconds{",
    );
    assert!(metrics.ends_with("# EOF\n"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_is_parked_without_running_counts_as_a_failure() {
    let app = App::on(Backend::sqlite());
    let dispatch_poison = async || {
        app.dispatch([Job::new(1)]).await;
        let lapse = "UPDATE msgq_messages SET headers = json_set(headers, '$.msgq-lapses', '4')";
        app.backend.sql().await.execute(lapse).await;
    };

    dispatch_poison().await;
    let limited = app.run("consume async --failure-limit 1 --stop-when-empty").await.ok().stderr;
    assert_has!(limited, "reached its limit", "failed=1");

    dispatch_poison().await;
    let (_worker, site) = app.serve("consume async").await;
    let page = site.showing("/metrics", r#"msgq_queue_messages{transport="async_failed",state="ready"} 2"#).await;
    assert_has!(
        page.body,
        r#"msgq_messages_failed_total{transport="async",type="unknown"} 1"#,
        r#"msgq_handler_duration_seconds_count{transport="async",type="unknown"} 0"#,
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_whose_threads_are_all_blocked_is_unhealthy() {
    let app = App::on(Backend::sqlite());
    let (_worker, site) = app.serve("consume async").await;
    assert_eq!(site.get("/healthz", &[]).await.status, 200);

    app.dispatch((0..8).map(|id| Job::doing(id, Act::Block(600_000)))).await;

    assert_eq!(site.showing("/healthz", "blocked every thread").await.status, 503);
}

#[tokio::test]
async fn logs_tell_of_failures_and_not_of_each_message() {
    let app = App::on(Backend::sqlite());
    let jobs = || (0..100).map(|id| Job::doing(id, if id == 0 { Act::Fail(1) } else { Act::Succeed }));

    app.dispatch(jobs()).await;
    let text = app.run("consume async --stop-when-empty").await.ok().stderr;
    app.dispatch(jobs()).await;
    let json = app.run("consume async --stop-when-empty --log-format json").await.ok().stderr;

    assert_has!(
        text,
        "consuming `async`",
        "message{type=\"Job\" id=",
        "will be retried retry=1",
        "handled=100 failed=1"
    );
    assert!(text.lines().count() < 10 && !text.contains("otel."), "{text}");
    let lines: Vec<Value> = json.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["retry"] == 1 && line["span"]["type"] == "Job"), "{json}");
}

#[tokio::test]
async fn text_from_a_message_cannot_forge_a_log_line_or_steer_a_terminal() {
    const FORGERY: &str = "\n\x1b[31mforged";
    let app = App::with(Backend::sqlite(), "transports: { async: { unknown_type_grace: 0 } }");
    let messenger = app.dispatch([Job { text: FORGERY.into(), ..Job::doing(1, Act::Refuse) }]).await;
    messenger.bus().dispatch(Raw { name: Some(FORGERY), body: b"{}".into() }).via("raw").await.unwrap();

    let log = app.run("consume async --stop-when-empty").await.ok().stderr;

    assert_eq!(log.lines().filter(|line| line.contains("failed for good")).count(), 2, "{log}");
    assert_has!(log, r"refused\n\u{1b}[31mforged");
    assert!(!log.contains('\x1b') && log.lines().all(|line| line.starts_with(char::is_numeric)), "{log}");
}

#[tokio::test]
async fn the_routing_is_drawn_for_mermaid_and_shells_get_completions() {
    let app = App::on(Backend::memory());

    let chart = app.run("debug --format mermaid").await.ok().stdout;

    let node = |name: &str| {
        chart
            .lines()
            .find(|line| line.contains(&format!("\"{name}\"")))
            .unwrap()
            .trim()
            .split(['[', '('])
            .next()
            .unwrap()
    };
    assert_has!(
        chart,
        "flowchart LR\n",
        format!("{} -->|\"messenger.bus.default\"| {}", node("Job"), node("async")),
        format!("{} -->|\"Job\"| {}", node("async"), node("run_job")),
        format!("{} -.->|failures| {}", node("async"), node("async_failed")),
    );
    assert_has!(app.run("completions bash").await.ok().stdout, "_fixture", "--stop-when-empty");
}
