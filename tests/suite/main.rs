//! Every test but those of the macros' errors is in this one binary, which keeps builds short.

#[macro_use]
mod support;

/// What needs no backend: buses, handlers, configuration and the test kit.
mod api {
    mod buses;
    mod config;
    mod errors;
    mod extensions;
    mod fuzz;
    mod limits;
    mod properties;
    mod routing;
    mod schedules;
    mod test_kit;
    mod workers;
}

/// What every transport must do, with workers inside the test's process.
mod conformance {
    mod delivery;
    mod failures;
    mod flow;
    mod replies;
    mod scheduling;
    mod stopping;
}

/// What every durable transport must do, with real processes.
mod process {
    mod bounds;
    mod chaos;
    mod cli;
    mod crashes;
    mod deploys;
    mod formats;
    mod leases;
    mod limits;
    mod schedules;
    mod signals;
    mod sqlite;
    mod startup;
    mod transactions;
}

/// The dashboard, metrics, health, traces and logs.
mod operating {
    mod browser;
    mod dashboard;
    mod observing;
}

/// What needs a server. These are ignored unless asked for.
mod servers {
    mod databases;
    mod outages;
    mod outbox;
    mod postgres;
    mod rabbit_node;
    mod rabbit_routing;
    mod redis;
    mod symfony;
    mod tls;
}
