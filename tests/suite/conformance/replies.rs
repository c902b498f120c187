//! Request and reply.

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};

use crate::support::*;

on_backends!(all:
    each_caller_gets_its_own_reply_or_error,
    a_handler_can_ask_with_one_slot,
    an_expired_request_is_not_run_and_leaves_nothing,
    a_late_reply_is_counted_and_dropped,
);
on_backends!(durable: the_ask_command_prints_the_reply);
on_backends!(stores: a_replayed_request_is_retried_like_any_message, requests_from_handlers_respect_a_lock);

#[derive(Message, Serialize, Deserialize)]
struct AskForLock(u64);

#[message_handler]
async fn ask_for_lock(message: &AskForLock, bus: Bus) -> HandlerResult {
    Ok(bus.ask(Locked(message.0)).await?)
}

async fn each_caller_gets_its_own_reply_or_error(backend: Backend) {
    let app = App::with(backend, "routing: { Add: async }");
    let messenger = app.messenger().await;

    let ask = async {
        let replies = try_join_all((0..200).map(|n| messenger.bus().ask(Add::to(n)).into_future())).await.unwrap();
        assert_eq!(replies, Vec::from_iter(1000..1200));
        let error = messenger.bus().ask(Add::to(u64::MAX)).await.unwrap_err();
        assert!(matches!(&error, msgq::Error::Remote { text, .. } if text.contains("too large")), "{error}");
    };
    messenger.worker(["async"]).run_until(ask).await.unwrap();

    assert_eq!((app.ledger.ids("add").len(), messenger.reply_stats()), (201, Default::default()));
}

async fn a_handler_can_ask_with_one_slot(backend: Backend) {
    let app = App::with(backend, "routing: { Add: async }");
    let messenger = app.messenger().await;

    let ask = async {
        for through in ["other", "async"] {
            assert_eq!(messenger.bus().ask(Add { n: 1, through: Some(through.into()) }).await.unwrap(), 1001);
        }
    };
    let first = messenger.worker(["async"]).concurrency(1).run_until(ask).map(Result::unwrap);
    messenger.worker(["other"]).concurrency(1).run_until(first).await.unwrap();

    assert_eq!(app.ledger.ids("add"), [1; 4]);
}

async fn an_expired_request_is_not_run_and_leaves_nothing(backend: Backend) {
    let app = App::with(backend, "routing: { Add: async }");
    let messenger = app.messenger().await;
    let ask = |n| messenger.bus().ask(Add::to(n)).timeout(millis(300)).into_future();

    (0..2000).for_each(|n| assert!(ask(n).now_or_never().is_none()));
    let errors = join_all((0..2000).map(ask)).await;
    assert!(errors.iter().all(|error| matches!(error, Err(msgq::Error::Timeout(_)))));
    // It is stored behind the requests, each of which has had its time by then.
    messenger.bus().dispatch(Job::new(1)).delay(millis(300)).await.unwrap();
    tokio::time::sleep(millis(300)).await;
    messenger.worker(["async"]).run_until(app.ledger.has(1, "done")).await.unwrap();

    assert_eq!((app.ledger.ids("add"), messenger.reply_stats().pending), (vec![], 0));
}

async fn a_late_reply_is_counted_and_dropped(backend: Backend) {
    let app = App::on(backend);
    let messenger = app.messenger().await;

    let ask = async {
        tokio::select! {
            reply = messenger.bus().ask(Job::doing(1, Act::Wait)).into_future() => panic!("{reply:?}"),
            () = app.ledger.has(1, "start") => app.ledger.open_gate(),
        }
        app.ledger.until(|| messenger.reply_stats().strays == 1).await;
    };
    messenger.worker(["async"]).run_until(ask).await.unwrap();
}

async fn the_ask_command_prints_the_reply(backend: Backend) {
    let app = App::with(backend, "routing: { Add: async }");
    assert_has!(app.run(r#"ask Add {"n":1} --timeout 0.2"#).await.fails(1), "no reply within 200ms");
    let _worker = app.spawn("consume async");

    assert_eq!(app.run(r#"ask Add {"n":5}"#).await.ok().stdout, "1005\n");
}

async fn a_replayed_request_is_retried_like_any_message(backend: Backend) {
    let app = App::with(backend, "transports: { async: { unknown_type_grace: 0 } }");
    let messenger = app.messenger().await;
    // The fixture does not know the type, and parks the request.
    let park = async {
        let _worker = app.spawn("consume async");
        while app.failed().await.is_empty() {}
    };
    tokio::select! {
        reply = messenger.bus().ask(FailsOnce).via("async").timeout(seconds(200)).into_future() => panic!("{reply:?}"),
        () = park => {}
    }

    app.run("failed:retry --all --force").await.ok();
    drain(&messenger).await;

    assert_eq!(app.ledger.ids("try"), [0, 1]);
}

#[derive(Message, Serialize, Deserialize)]
struct FailsOnce;

#[message_handler]
async fn fail_once(_: &FailsOnce, envelope: &Envelope, ledger: Inject<Ledger>) -> HandlerResult {
    ledger.note("try", envelope.retry_count().into(), None);
    if envelope.retry_count() == 0 { Err("not yet".into()) } else { Ok(()) }
}

#[tokio::test]
async fn a_limit_cannot_be_checked_while_a_transaction_locks_the_store() {
    let overrides = "buses: { main: { middleware: [transaction] } }, routing: { AskForLock: async, Locked: async }";
    let app = App::with(Backend::sqlite(), overrides);
    app.write(".env", format!("DATABASE_URL={}", app.backend.url()));
    let messenger = app.messenger().await;
    messenger.bus().dispatch(AskForLock(1)).await.unwrap();

    drain(&messenger).await;

    assert_has!(
        app.ledger.envelopes("parked")[0].last::<ErrorDetailsStamp>().unwrap().message,
        "set `store` to another database"
    );
}

async fn requests_from_handlers_respect_a_lock(backend: Backend) {
    let app = App::with(backend, "routing: { AskForLock: async, Locked: async }");
    let messenger = app.messenger().await;
    messenger.bus().dispatch_all((0..16).map(AskForLock)).await.unwrap();

    messenger.worker(["async"]).stop_when_empty().run().await.unwrap();

    let (enters, leaves) = (app.ledger.entries("enter"), app.ledger.entries("leave"));
    assert_eq!(app.ledger.sorted("leave"), range(16));
    assert!(enters[1..].iter().zip(&leaves).all(|(next, last)| next.at >= last.at));
}
