//! A counter in each kind of database, for `doctrine_transaction`.

use msgq::prelude::*;
use msgq::sqlx;
use serde::{Deserialize, Serialize};

use crate::{Job, Ledger};

/// What a handler does after it has counted.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Then {
    #[default]
    Nothing,
    /// Dispatches jobs 0 and 1, the second after the current bus. A later handler then fails once.
    DispatchAndFail,
    /// Counts again through a nested dispatch.
    Nest,
    /// Dispatches an unrouted job after the current bus.
    FollowUp,
    FollowUpElsewhere,
    /// Loses the transaction once, as after a deadlock, and goes on to dispatch job 9.
    RollBack,
    /// Waits for the gate to open.
    Wait,
}

macro_rules! counter {
    ($module:ident, $name:literal, $database:ty) => {
        mod $module {
            use super::*;

            #[derive(Message, Serialize, Deserialize)]
            #[message(name = $name)]
            struct Count {
                #[serde(default)]
                then: Then,
            }

            #[message_handler(priority = 1)]
            async fn count(
                message: &Count,
                mut tx: msgq::Transaction<$database>,
                bus: Bus,
                ledger: Inject<Ledger>,
            ) -> HandlerResult {
                sqlx::query("UPDATE counter SET total = total + 1").execute(&mut *tx.connection()?).await?;
                ledger.note("count", 0, None);
                match message.then {
                    Then::Nothing => {}
                    Then::DispatchAndFail => {
                        bus.dispatch(Job::new(0)).await?;
                        bus.dispatch(Job::new(1)).after_current_bus().await?;
                    }
                    Then::Nest => {
                        let at_once = TransportNamesStamp { transport_names: Vec::new() };
                        bus.dispatch(Count { then: Then::Nothing }).with(at_once).await?;
                    }
                    Then::FollowUp => {
                        let at_once = TransportNamesStamp { transport_names: Vec::new() };
                        bus.dispatch(Job::doing(7, crate::Act::Fail(1))).with(at_once).after_current_bus().await?;
                    }
                    Then::FollowUpElsewhere => _ = bus.dispatch(Job::new(8)).via("other").after_current_bus().await?,
                    Then::RollBack => {
                        if ledger.ids("count").len() == 1 {
                            sqlx::raw_sql("ROLLBACK").execute(&mut *tx.connection()?).await?;
                        }
                        bus.dispatch(Job::new(9)).await?;
                    }
                    Then::Wait => ledger.until(|| ledger.is_open()).await,
                }
                Ok(())
            }

            #[message_handler]
            async fn check(message: &Count, envelope: &Envelope) -> HandlerResult {
                let fails = message.then == Then::DispatchAndFail && envelope.retry_count() == 0;
                if fails { Err("not this time".into()) } else { Ok(()) }
            }
        }
    };
}

counter!(sqlite, "count.sqlite", sqlx::Sqlite);
counter!(postgres, "count.postgres", sqlx::Postgres);
counter!(mysql, "count.mysql", sqlx::MySql);
