use msgq::prelude::*;

#[derive(Message)]
#[message(nmae = "misspelt")]
struct UnknownKey;

#[derive(Message)]
#[message(local, name = "a", name = "b")]
struct NamedTwice;

#[derive(Message)]
#[message(local, name = "")]
struct Nameless;

#[derive(Message)]
#[message(local, transport = "async")]
struct LocalAndRouted;

#[derive(Message)]
struct Generic<T>(T);

#[derive(Stamp)]
#[stamp(global)]
struct UnknownStampKey;

#[message_handler]
async fn a_broken_message_adds_no_error_here(_: &UnknownKey) {}

#[derive(Message)]
#[message(concurrency = 0)]
struct NeverRuns;

#[derive(Message)]
#[message(rate_limiter("api", by = tenant))]
struct UnknownLimitOption;

fn main() {}
