//! Refuses a pooler that does not track prepared statements. Behind one, a client can run another's by its name.

use std::time::{Duration, Instant};

use crate::backend::sql::session::{Fault, Session, SqlResult, Statement};
use crate::transport::BackendError;

/// A pooler's other clients can hide the fault from one round, by reordering its server connections.
const ROUNDS: usize = 4;

/// No round starts after this, or connecting to a distant server would time out.
const PATIENCE: Duration = Duration::from_secs(2);

/// Has two new connections take turns, each with a statement of its own, to which sqlx gives the same name.
///
/// Behind such a pooler they pass only if each is given its own server connection again in every round.
pub(super) async fn probe(first: &mut dyn Session, second: &mut dyn Session) -> SqlResult<()> {
    let mut turns: [(&mut dyn Session, i64); 2] = [(first, 1), (second, 2)];
    let started = Instant::now();
    for _ in (0..ROUNDS).take_while(|_| started.elapsed() < PATIENCE) {
        for (session, own) in &mut turns {
            // Outside a transaction, sqlx would silently prepare a missing statement again.
            session.execute(Statement::new("BEGIN")).await?;
            let answer = session.fetch_int(Statement::new(format!("SELECT {own}::bigint"))).await?;
            session.execute(Statement::new("COMMIT")).await?;
            if answer != Some(*own) {
                return Err(untracked("another client's prepared statement was run"));
            }
        }
        // Strict turns would keep in step with a pooler that rotates two server connections.
        turns.reverse();
    }
    Ok(())
}

pub(super) fn untracked(symptom: &str) -> Fault {
    BackendError::misconfigured(format!(
        "{symptom}; PgBouncer in transaction mode needs `max_prepared_statements` above 0 (from 1.21), or else use `pool_mode = session`"
    ))
    .into()
}
