//! The contract for entries and leases.

use super::*;

pub async fn only_the_first_claim_gets_the_lease_and_its_fill_wakes_the_rest(it: &Subject) {
    let mut pushes = it.listen(1).await;
    assert_eq!(it.claim(1, 10).await, Claimed::Leased);
    assert!(matches!(it.claim(1, 11).await, Claimed::Busy { token: 10, failures: 0, .. }));
    assert!(!it.settle(lease(1, 11), value(b"intruder")).await);
    assert!(it.settle(lease(1, 10), value(b"row")).await);
    pushes.expect(Push::Wake(vec![key("k")])).await;
    assert_eq!(value_of(it.claim(1, 12).await), b"row");
}

pub async fn inspecting_shows_a_slot_and_leaves_it_as_it_was(it: &Subject) {
    let inspect = async |stamp| it.store.inspect(&key("k"), stamp).await.unwrap();
    assert_eq!(inspect(1).await, SlotContents::default());
    assert_eq!(it.claim(1, 10).await, Claimed::Leased);
    assert_eq!(inspect(1).await, SlotContents { is_leased: true, ..SlotContents::default() });
    assert!(it.settle(lease(1, 10), Ending::Fail(b"down".into())).await);
    let failure = Some(b"down".into());
    assert_eq!(inspect(1).await, SlotContents { failure, ..SlotContents::default() });

    assert_eq!(it.claim(1, 11).await, Claimed::LeasedAfter(b"down".into()));
    assert!(it.settle(lease(1, 11), value(b"row")).await);
    let SlotContents { value: Some((bytes, life)), is_leased: false, failure: None } =
        inspect(1).await
    else {
        panic!("not only a value")
    };
    assert!(bytes == b"row" && life <= LONG);
    assert_eq!(inspect(2).await, SlotContents::default());
}

pub async fn any_bytes_come_back_as_they_are(it: &Subject) {
    let mut values = vec![vec![], b"null".into(), vec![0; 50], vec![255; 1 << 20]];
    values.extend((0..1200).map(|number: u32| number.to_string().into()));
    let leases = (0..values.len())
        .map(|index| Lease { key: key(&format!("{{{index}}} \0")), ..lease(1, 1) });
    let claims: Vec<_> = leases.map(claim).collect();
    assert!(
        it.store
            .claim(&claims, LONG)
            .await
            .iter()
            .all(|answer| matches!(answer, Ok(Claimed::Leased)))
    );
    let settlement = |(claim, bytes): (&Claim, &Vec<u8>)| {
        let ending = value(bytes);
        Settlement { lease: claim.lease.clone(), ending, for_waiters: false }
    };
    let settlements: Vec<_> = claims.iter().zip(&values).map(settlement).collect();
    assert!(it.store.settle(&settlements).await.into_iter().all(Result::unwrap));
    // Having just seen only empty keys, Redis finds these by `SET NX` first, and then by `MGET`.
    for _ in 0..2 {
        let read: Vec<_> = it
            .store
            .claim(&claims, LONG)
            .await
            .into_iter()
            .map(|hit| value_of(hit.unwrap()))
            .collect();
        assert!(read == values);
    }
}

pub async fn a_fill_after_a_delete_is_refused(it: &Subject) {
    it.claim(1, 10).await;
    it.store.delete(&[key("k")]).await.unwrap();
    assert!(!it.store.extend(&[lease(1, 10)], LONG).await.remove(0).unwrap());
    assert!(!it.settle(lease(1, 10), value(b"old")).await);
    assert_eq!(it.claim(1, 11).await, Claimed::Leased);
    assert!(!it.settle(lease(1, 10), value(b"old")).await);
}

pub async fn a_lease_that_ran_out_is_taken_over_and_its_holder_fenced(it: &Subject) {
    it.store.claim(&[claim(lease(1, 10))], Duration::from_secs(30)).await;
    assert!(it.store.extend(&[lease(1, 10)], LONG).await.remove(0).unwrap());
    assert!(
        matches!(it.claim(1, 11).await, Claimed::Busy { remaining, .. } if remaining > LONG / 2 && remaining <= LONG)
    );
    it.store.extend(&[lease(1, 10)], Duration::from_millis(5)).await;
    eventually_async("the lease runs out", async || it.claim(1, 11).await == Claimed::Leased).await;
    assert!(!it.settle(lease(1, 10), value(b"old")).await);
    assert!(it.settle(lease(1, 11), value(b"new")).await);
}

pub async fn stamps_live_side_by_side_until_one_delete_ends_them(it: &Subject) {
    for stamp in 0..=SLOTS as u8 {
        it.fill(stamp.into(), &[stamp]).await;
    }
    for stamp in 1..=SLOTS as u8 {
        assert_eq!(value_of(it.claim(stamp.into(), 1).await), [stamp]);
    }
    assert_eq!(it.claim(0, 1).await, Claimed::Leased, "the oldest gave way");
    it.store.delete(&[key("k")]).await.unwrap();
    assert_eq!((it.claim(3, 2).await, it.claim(4, 3).await), (Claimed::Leased, Claimed::Leased));
}

pub async fn a_refresh_leases_beside_the_value_and_its_failure_keeps_it(it: &Subject) {
    it.fill(1, b"row").await;
    let refresh = |token| Claim { rejected: Some(99), ..claim(lease(1, token)) };
    assert_eq!(it.ask(refresh(10)).await, Claimed::Leased);
    assert_eq!(value_of(it.claim(1, 11).await), b"row");
    assert!(it.settle(lease(1, 10), Ending::Fail(b"down".into())).await);
    assert_eq!(value_of(it.claim(1, 11).await), b"row");

    assert_eq!(it.ask(refresh(12)).await, Claimed::LeasedAfter(b"down".into()));
    let ends = Some(Timestamp::now() + LONG);
    it.settle(lease(1, 12), Ending::Fill { bytes: b"new".into(), life: 3 * LONG, ends }).await;
    let hit = it.ask(refresh(13)).await;
    assert!(matches!(hit, Claimed::Hit { filled_by: 12, life, .. } if life < 2 * LONG));
}

pub async fn an_error_reaches_waiters_and_pauses_loads_only_when_repeated(it: &Subject) {
    it.claim(1, 10).await;
    it.settle(lease(1, 10), Ending::Fail(b"down".into())).await;
    let leased = Claimed::LeasedAfter(b"down".into());
    assert_eq!(it.claim(1, 11).await, leased, "a new reader tries again");
    let waiter = Claim { failures_seen: Some(0), ..claim(lease(1, 12)) };
    assert_eq!(it.ask(waiter).await, Claimed::Failed(b"down".into()));

    let mut paused = false;
    for _ in 0..10 {
        it.settle(lease(1, 11), Ending::Fail(b"down".into())).await;
        paused = it.claim(1, 11).await == Claimed::Failed(b"down".into());
        if paused {
            break;
        }
    }
    assert!(paused);
    eventually_async("the pause ends", async || it.claim(1, 13).await == leased).await;
}

pub async fn a_fill_for_waiters_is_kept_only_if_there_are_some(it: &Subject) {
    let settle =
        |token| [Settlement { lease: lease(1, token), ending: value(b"row"), for_waiters: true }];
    it.claim(1, 10).await;
    let read = it.store.claim(&[claim(lease(1, 13))], Duration::ZERO).await.remove(0);
    assert!(matches!(read, Ok(Claimed::Busy { .. })));
    it.store.settle(&settle(10)).await;
    assert_eq!(it.claim(1, 11).await, Claimed::Leased, "one who only read is no waiter");
    it.claim(1, 12).await;
    it.store.settle(&settle(11)).await;
    assert!(matches!(it.claim(1, 12).await, Claimed::Hit { life, .. } if life <= WAITERS_LIFE));
}

pub async fn nothing_counts_under_another_replication_id(it: &Subject) {
    it.fill(1, b"row").await;
    it.claim(2, 10).await;
    let before = it.renew(1, Position::default()).await.head;
    (it.restart)();
    assert!(!it.settle(lease(2, 10), value(b"row")).await);
    assert_eq!(it.claim(1, 11).await, Claimed::Leased);
    let receipt = it.append(b"x", &[]).await;
    assert!(
        receipt.at.epoch != before.epoch && receipt.presence_left.is_zero() && receipt.age < LONG
    );
}

pub async fn a_fill_for_a_lease_from_another_primary_is_never_read(it: &Subject) {
    it.claim(1, 10).await;
    (it.restart)();
    it.settle(lease(1, 10), value(b"row")).await;
    assert_eq!(it.claim(1, 11).await, Claimed::Leased);
}
