//! A second cache, whose values are built from the first one's. A page is a copy of its row, so the history
//! judges a read of it as a read of that row.

use std::sync::{Arc, Weak};

use snowshed::{BoxError, Cache, Call, Loaded, Loader, Shed, ValueOrGuard};
use testkit::history::{Action, Answer};
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::callers::answer_of;
use crate::fleet::{Fleet, Member, NAME};
use crate::spelling::spell;

pub const PAGES: &str = "pages";

/// The row's version and period, and whether the filter said that there is none.
pub type Page = (Option<(u64, u64)>, bool);

/// The tag that a row shares with every second one.
pub fn group_of(key: u64) -> String {
    format!("group:{}", key % 2)
}

struct Renderer {
    fleet: Weak<Fleet>,
    node: usize,
}

impl Loader<u64, Page> for Renderer {
    async fn load(&self, keys: &[u64], _: &Call) -> Result<Vec<Loaded<Page>>, BoxError> {
        let (fleet, mut pages) = (self.fleet.upgrade().ok_or("the run is over")?, Vec::new());
        for key in keys {
            pages.push(render(&fleet, self.node, *key).await?);
        }
        Ok(pages)
    }

    fn batch_size(&self) -> usize {
        3
    }
}

pub fn cache(fleet: &Arc<Fleet>, shed: &Shed, node: usize) -> Cache<u64, Page> {
    let origin = shed.origin(PAGES).queue_wait(fleet.plan.queue_wait).timeout(fleet.plan.timeout);
    let cache = shed.cache(PAGES).origin(&origin.build()).ttl(fleet.plan.ttl);
    if fleet.plan.pages_are_claimed {
        cache.build_without_loader()
    } else {
        cache.build_with(Renderer { fleet: Arc::downgrade(fleet), node })
    }
}

async fn read_row(member: &Member, key: u64) -> Result<Page, BoxError> {
    let rows = member.cache.get().ok_or("that node has no rows")?;
    match answer_of(&rows.get_each(&spell(&[key]), None).await[0]) {
        Answer::Row { version, period } => Ok((Some((version, period)), false)),
        Answer::Failed => Err("the row could not be read".into()),
        answer => Ok((None, answer == Answer::Refused)),
    }
}

/// Reads the row on this node, which records it. Or it reads through any node as a client would, and names
/// the tags itself.
async fn render(fleet: &Arc<Fleet>, node: usize, key: u64) -> Result<Loaded<Page>, BoxError> {
    let page = if fleet.dice.chance(0.4)
        || fleet.members()[node].cache.get().is_none() && fleet.plan.schedule.is_some()
    {
        Loaded::Row(read_row(&fleet.members()[node], key).await?)
    } else {
        let (other, (reply, replied)) = (fleet.any_node(), oneshot::channel());
        other.clone().spawn("read for a page", async move {
            let _ = reply.send(read_row(&other, key).await);
        });
        let full_name = format!("{NAME}:{}", spell(&[key])[0]);
        Loaded::Row(replied.await??).tagged([full_name, group_of(key)])
    };
    sleep(fleet.dice.up_to(fleet.dice.pick(&[fleet.plan.latency, fleet.plan.load_time]))).await;
    Ok(page)
}

async fn read(fleet: &Arc<Fleet>, node: usize, pages: &Cache<u64, Page>, key: u64) -> Option<Page> {
    if !fleet.plan.pages_are_claimed || fleet.dice.chance(0.2) {
        return pages.get(&key).await.ok()?.as_deref().copied();
    }
    let guard = match pages.claim(&key, None).await.ok()? {
        ValueOrGuard::Value(answer) => return answer.value.as_deref().copied(),
        ValueOrGuard::Guard(guard) => guard,
    };
    let rendered = guard.run(render(fleet, node, key));
    match tokio::time::timeout(guard.time_left(), rendered).await.ok()? {
        Ok(_) if fleet.dice.chance(0.1) => drop(guard),
        Ok(page) => _ = guard.fill(page).await,
        Err(error) => _ = guard.fail(error).await,
    }
    None
}

pub fn start_read(fleet: &Arc<Fleet>, member: &Member, keys: &[u64]) {
    let Some(pages) = &member.pages else { return };
    for &key in keys {
        let (fleet, pages, node) = (fleet.clone(), pages.clone(), member.number);
        member.spawn("page read", async move {
            let span = fleet.history.begin(Action::Read { node, key });
            span.answer(match read(&fleet, node, &pages, key).await {
                Some((Some((version, period)), _)) => Answer::Row { version, period },
                Some((None, true)) => Answer::Refused,
                Some((None, false)) => Answer::Absent,
                None => Answer::Failed,
            });
        });
    }
}
