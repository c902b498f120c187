use msgq::prelude::*;

#[derive(Message)]
#[message(local)]
struct Ping;

struct Plain;

#[derive(Message)]
struct WithoutSerde;

#[message_handler]
async fn not_a_message(_: &Plain) {}

#[message_handler]
async fn owned_but_not_clone(_: Ping) {}

#[message_handler]
async fn service_without_inject(_: &Ping, _: Plain) {}

#[message_handler]
async fn borrowed_service(_: &Ping, _: &Plain) {}

#[message_handler]
async fn tick_in_a_handler(_: &Ping, _: Tick) {}

#[message_handler]
async fn wrong_return(_: &Ping) -> u32 {
    1
}

#[cron_task("0 3 * * *")]
async fn message_in_a_task(_: Ping) {}

#[middleware("audit")]
async fn wrong_middleware_return(_: &mut Envelope, _: msgq::Next<'_>) {}

#[event_listener]
fn not_an_event(_: &Plain) {}

#[message_handler(batch = 10)]
async fn not_a_batch(_: Vec<u8>) {}

fn main() {}
