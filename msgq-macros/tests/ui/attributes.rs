use msgq::prelude::*;

#[derive(Message)]
#[message(local)]
struct Ping;

#[message_handler(transport = "async")]
async fn unknown_key(_: &Ping) {}

#[message_handler(timeout = "soon")]
async fn bad_timeout(_: &Ping) {}

#[message_handler(timeout = "30s")]
fn timeout_on_a_plain_function(_: &Ping) {}

#[message_handler]
async fn no_message() {}

#[message_handler]
async fn mutable_message(_: &mut Ping) {}

#[message_handler]
async fn generic<T>(_: &Ping) {}

#[message_handler]
struct NotAFunction;

#[cron_task]
async fn no_expression() {}

#[cron_task("0 3 * *")]
async fn four_fields() {}

#[cron_task("0 25 * * *")]
async fn no_such_hour() {}

#[cron_task("0 0 30 2 *")]
async fn never() {}

#[cron_task("*/90 * * * *")]
async fn oversize_step() {}

#[cron_task("0 3 * * *", zone = "UTC")]
async fn unknown_task_key() {}

#[cron_task("0 3 * * *", timezone = "Europe/Berln")]
async fn unknown_zone() {}

#[cron_task("0 3 * * *", missed = "some")]
async fn unknown_policy() {}

#[periodic_task("often")]
async fn bad_interval() {}

#[periodic_task("1h", from = "2027-02-01", until = "2027-01-01")]
async fn ends_before_it_starts() {}

#[message_handler(wait = "1s")]
async fn wait_without_batch(_: &Ping) {}

#[message_handler(batch = 0)]
async fn empty_batch(_: Batch<Ping>) {}

#[message_handler(batch = 10)]
async fn one_envelope_for_a_batch(_: Batch<Ping>, _: &Envelope) {}

#[middleware("audit")]
async fn without_next(_: &mut Envelope) -> msgq::Result<()> {
    Ok(())
}

#[event_listener]
async fn async_listener(_: &MessageFailed) {}

fn main() {}
