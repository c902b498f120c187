//! What the application's own code can do inside a worker.

use crate::support::*;

#[derive(Message, Serialize, Deserialize)]
struct Escalate;

#[message_handler]
async fn escalate(_: &Escalate, envelope: &Envelope, bus: Bus, ledger: Inject<Ledger>) -> HandlerResult {
    if envelope.last::<PriorityStamp>().is_none() {
        bus.dispatch(envelope.clone()).priority(9).await?;
    }
    ledger.note("escalate", 0, Some(envelope));
    Ok(())
}

#[tokio::test]
async fn a_received_envelope_that_is_given_a_priority_is_queued_anew() {
    let app = App::with(Backend::memory(), "routing: { Escalate: async }");
    let messenger = app.messenger().await;
    let first = messenger.bus().dispatch(Escalate).await.unwrap().id();

    drain(&messenger).await;

    assert_eq!(Vec::from_iter(app.ledger.envelopes("escalate").iter().map(|run| run.id() == first)), [true, false]);
}

#[derive(Message, Serialize, Deserialize)]
struct ThenWatch;

#[message_handler]
async fn then_watch(_: &ThenWatch, bus: Bus) -> HandlerResult {
    let at_once = TransportNamesStamp { transport_names: Vec::new() };
    bus.dispatch(Job::doing(1, Act::Watch)).with(at_once).after_current_bus().await?;
    Ok(())
}

#[tokio::test]
async fn a_held_message_hears_of_its_workers_shutdown() {
    let app = App::on(Backend::memory());
    let messenger = app.messenger().await;
    messenger.bus().dispatch(ThenWatch).via("async").await.unwrap();

    messenger.worker(["async"]).run_until(app.ledger.has(1, "start")).await.unwrap();

    assert_eq!(app.ledger.ids("done"), [1]);
}

#[derive(Stamp, Debug, Serialize)]
struct Explosive;

impl<'de> Deserialize<'de> for Explosive {
    fn deserialize<D: serde::Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        panic!("as the test wants")
    }
}

#[tokio::test]
async fn a_stamp_that_panics_when_it_is_read_parks_its_message() {
    let app = App::on(Backend::sqlite().with_lease(1));
    let messenger = app.messenger().await;
    messenger.bus().dispatch(Job::new(1)).with(Explosive).await.unwrap();

    drain(&messenger).await;

    assert_has!(app.failed().await[0]["error"], "`Explosive` stamp cannot be read");
}

/// Blocks until the gate opens.
#[event_listener]
fn stall(event: &MessageSent, ledger: Inject<Ledger>) {
    if event.envelope.message::<msgq_tests::Beat>().is_some() && &*event.transport == "scheduler_stalled" {
        ledger.note("stall", 0, None);
        while !ledger.is_open() {
            std::thread::sleep(millis(5));
        }
    }
}

#[tokio::test]
async fn a_listener_that_blocks_on_a_tick_stops_no_other_work() {
    let app = App::with(Backend::sqlite(), "schedules: { stalled: { beat: { every: 1s, message: Beat } } }");
    let messenger = app.messenger().await;

    let meanwhile = async {
        app.ledger.has(1, "stall").await;
        let sent = tokio::time::timeout(seconds(60), messenger.bus().dispatch(Job::new(1))).await;
        app.ledger.open_gate();
        sent.unwrap().unwrap();
        app.ledger.has(1, "done").await;
    };
    messenger.worker(["async", "scheduler_stalled"]).run_until(meanwhile).await.unwrap();
}
