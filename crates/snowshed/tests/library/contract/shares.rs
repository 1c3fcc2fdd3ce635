//! How an origin's permits are shared among lanes, and kept for connections.

use super::*;

/// A request for a limit of 16, from a node with several caches. A lane is its id, held and wanted.
fn asking(node: u64, epoch: u64, serial: u64, lanes: &[(u32, u32, u32)]) -> PermitRequest {
    let lanes =
        lanes.iter().map(|&(id, held, wanted)| LaneRequest { lane: LaneId(id), held, wanted });
    let plain = permit_request(node, epoch, serial, 0, 0);
    PermitRequest { lanes: lanes.collect(), is_shared: true, limit: 16, ..plain }
}

async fn present(it: &Subject, nodes: u64) -> u64 {
    for node in 1..nodes {
        it.renew(node, Position::default()).await;
    }
    it.renew(nodes, Position::default()).await.head.epoch
}

pub async fn each_lane_leaves_room_for_the_others(it: &Subject) {
    let epoch = present(it, 2).await;
    assert_eq!(it.permits(asking(1, epoch, 1, &[(0, 0, 16)])).await, granted(&[4], 0), "scans");
    assert_eq!(it.permits(asking(1, epoch, 2, &[(7, 0, 16)])).await, granted(&[12], 0));
    let both = asking(2, epoch, 1, &[(7, 0, 16), (8, 0, 16)]);
    assert_eq!(it.permits(both).await, granted(&[0, 2], 0), "the lane is full fleet-wide");
    let third = asking(1, epoch, 3, &[(7, 12, 4), (9, 0, 2)]);
    assert_eq!(it.permits(third).await, granted(&[0, 1], 0), "the last is for a lane with none");
}

pub async fn idle_connections_keep_their_permits_until_another_node_needs_them(it: &Subject) {
    let mut pushes = it.listen(1).await;
    let epoch = present(it, 2).await;
    let keeping = |serial, kept| PermitRequest { kept, ..asking(1, epoch, serial, &[]) };
    assert_eq!(it.permits(keeping(1, 15)).await, granted(&[], 0));
    assert_eq!(it.permits(asking(2, epoch, 1, &[(7, 0, 5)])).await, granted(&[1], 0));
    pushes.expect(Push::Permits).await;
    // A node's place in line runs out, so on a busy machine it may have to ask again.
    let serial = std::cell::Cell::new(1);
    let next = || serial.replace(serial.get() + 1) + 1;
    eventually_async("just enough are recalled", async || {
        it.permits(keeping(next(), 15)).await;
        it.permits(asking(2, epoch, next(), &[(7, 1, 4)])).await;
        it.permits(keeping(next(), 15)).await == granted(&[], 4)
    })
    .await;
    it.permits(keeping(next(), 11)).await;
    assert_eq!(it.permits(asking(2, epoch, next(), &[(7, 1, 5)])).await, granted(&[4], 0));
    eventually_async("a node that doesn't answer is overruled", async || {
        it.permits(asking(2, epoch, next(), &[(7, 5, 1)])).await == granted(&[1], 0)
    })
    .await;
}

#[tokio::test]
async fn both_stores_give_the_same_answers_to_any_requests() {
    let (stores, mut compared) = ([embedded(), standalone()], 0);
    for seed in 0.. {
        let mut random = fastrand::Rng::with_seed(seed);
        stores.iter().for_each(|it| (it.flush)());
        let epochs = [present(&stores[0], 4).await, present(&stores[1], 4).await];
        let (limit, is_shared) = (random.choice([1, 2, 5, 16]).unwrap(), random.bool());
        let (lanes, started) = (random.u32(1..5), std::time::Instant::now());
        for serial in 1..30 {
            let (node, kept) = (random.u64(1..=4), random.u32(..=limit) / random.u32(1..9));
            let lane =
                |id| (id, random.u32(..=limit) / random.u32(2..12), random.u32(..=limit / 2 + 1));
            let mut asked: Vec<_> = (u32::from(seed % 2 == 0)..lanes).map(lane).collect();
            random.shuffle(&mut asked);
            let request = |epoch| PermitRequest {
                kept,
                limit,
                is_shared,
                ..asking(node, epoch, serial, &asked)
            };
            let one = stores[0].permits(request(epochs[0])).await;
            let other = stores[1].permits(request(epochs[1])).await;
            // From then on, answers depend on each store's clock.
            if started.elapsed() >= RECALL_WAIT {
                break;
            }
            assert_eq!(one, other, "seed {seed}: {:?}", request(0));
            compared += 1;
        }
        if compared > 2000 {
            return;
        }
    }
}
