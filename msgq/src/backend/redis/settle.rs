//! Ending and extending claims, with one script for each stream and consumer.

use std::collections::{BTreeMap, HashSet};

use super::entry::Place;
use super::{RedisQueue, script};
use crate::transport::{Action, BackendResult, Receipt, Replacement, Settled, Transport};

/// Lua passes at most some thousands of arguments to a command.
const CHUNK: usize = 2048;

/// `None` for an action renews.
pub(super) type Change<'a> = (Receipt, Option<&'a Action>);

/// `consumer` names the holder of a claim that is alone, or not. Empty means that nobody may hold it.
/// No claim can have lapsed before `safe_until`, by the server's clock.
pub(super) async fn apply(
    queue: &RedisQueue,
    consumer: impl Fn(bool) -> String,
    safe_until: u64,
    changes: &[Change<'_>],
) -> Vec<BackendResult<Settled>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (position, (receipt, action)) in changes.iter().enumerate() {
        let place = Place::from(*receipt);
        groups.entry((place.priority, place.is_alone)).or_default().push((place, *action, position));
    }
    let mut results = vec![Ok(Settled::Done); changes.len()];
    for ((_, is_alone), mut group) in groups {
        group.sort_unstable_by_key(|(place, ..)| *place);
        for chunk in group.chunks(CHUNK) {
            match apply_chunk(queue, &consumer(is_alone), safe_until, chunk).await {
                Ok(lost) if lost.is_empty() => {}
                Ok(lost) => chunk
                    .iter()
                    .filter(|(place, ..)| lost.contains(&place.id()))
                    .for_each(|(.., position)| results[*position] = Ok(Settled::Lost)),
                Err(error) => chunk.iter().for_each(|(.., position)| results[*position] = Err(error.clone())),
            }
        }
    }
    results
}

async fn apply_chunk(
    queue: &RedisQueue,
    consumer: &str,
    safe_until: u64,
    chunk: &[(Place, Option<&Action>, usize)],
) -> BackendResult<HashSet<String>> {
    let (Some((first, ..)), Some((last, ..))) = (chunk.first(), chunk.last()) else { return Ok(HashSet::new()) };
    let (mut others, mut stores) = (Vec::<&RedisQueue>::new(), Vec::new());
    for (place, action, _) in chunk {
        let Some(Action::Replace(replacements)) = action else { continue };
        for Replacement { target, message } in replacements {
            let target = target.as_deref().and_then(RedisQueue::of).unwrap_or(queue);
            // On a cluster, a reply's stream is in another slot.
            if !queue.commits_with(target) {
                target.send(std::slice::from_ref(message)).await.into_iter().collect::<BackendResult<()>>()?;
                continue;
            }
            let known = others.iter().position(|other| other.keys[0] == target.keys[0]);
            stores.push((place, known.unwrap_or(others.len()) + 1, target, message));
            others.extend(known.is_none().then_some(target));
        }
    }

    let removal = match (queue.options.delete_after_ack, queue.options.is_shared) {
        (false, _) => "keep",
        // PHP acknowledges and then deletes, and exits if the entry has gone in between.
        (true, true) => "delete",
        (true, false) => "trim",
    };
    let mut command = queue.eval(script!("settle.lua"), &others);
    command.arg(first.priority).arg(consumer).arg(removal).arg(first.id()).arg(last.id()).arg(safe_until);
    let kind = |action: Option<&Action>| action.map_or(2, |action| usize::from(matches!(action, Action::Release)));
    // Those to remove, to release and to renew.
    for wanted in 0..3 {
        let ids: Vec<_> =
            chunk.iter().filter(|(_, action, _)| kind(*action) == wanted).map(|(place, ..)| place.id()).collect();
        command.arg(ids.len()).arg(ids);
    }
    for (place, dozen, target, message) in stores {
        target.write_message(command.arg(place.id()).arg(dozen), message);
    }
    queue.server.run(&command).await
}
