//! The contract for the log, presence, permits and blobs.

use super::*;

pub async fn the_log_is_consecutive_and_pushed(it: &Subject) {
    let (mut reader, mut writer) = (it.listen(1).await, it.listen(2).await);
    let start = it.renew(1, Position::default()).await;
    assert_eq!(start.records, Records::Gap(vec![]));
    assert!(start.time.duration_since(Timestamp::now()).unsigned_abs() < LONG);
    it.append(b"one", &[]).await;
    let at = it.append(b"two", &["rate"]).await.at;
    assert_eq!(at, Position { index: 2, ..start.head });
    reader.expect(Push::Record(at, b"two".into())).await;
    it.store.acknowledge(1, at, &[2]).await.unwrap();
    writer.expect(Push::Acknowledged(1, at)).await;

    assert_eq!(
        it.renew(1, start.head).await.records,
        Records::Following(vec![b"one".into(), b"two".into()])
    );
    assert_eq!(
        it.renew(3, Position::default()).await.records,
        Records::Gap(vec![("rate".into(), 2)])
    );
    (it.flush)();
    let after = it.renew(1, at).await;
    assert!(
        after.head.epoch != at.epoch && after.records == Records::Gap(vec![]) && after.nodes == [1]
    );
    writer.expect(Push::Epoch).await;
}

pub async fn a_trimmed_log_shows_a_gap(it: &Subject) {
    let start = it.renew(1, Position::default()).await.head;
    for _ in 0..=LOG_BYTES / PAGE_BYTES {
        it.append(&vec![7; PAGE_BYTES], &[]).await;
    }
    assert!(matches!(it.store.read_log(start).await.unwrap().records, Records::Gap(_)));
    let page = it.store.read_log(Position { index: 1, ..start }).await.unwrap();
    assert!(matches!(page.records, Records::Following(records) if records.len() == 1));
}

pub async fn a_receipt_lists_those_who_are_present(it: &Subject) {
    let mut pushes = it.listen(1).await;
    let brief = Duration::from_millis(5);
    let renewal = Renewal {
        node: 3,
        liveness: brief,
        longest: 2 * LONG,
        from: Position::default(),
        permits: vec![],
    };
    it.store.renew(&renewal).await.unwrap();
    it.renew(1, Position::default()).await;
    it.renew(2, Position::default()).await;
    it.store.leave(2).await.unwrap();
    pushes.expect(Push::Left(2)).await;
    eventually_async("the brief presence ends", async || {
        it.append(b"x", &[]).await.present.len() == 1
    })
    .await;
    let receipt = it.append(b"x", &[]).await;
    assert!(matches!(receipt.present[..], [(1, left)] if left > LONG / 2 && left <= LONG));
    assert_eq!(receipt.longest, 2 * LONG);
}

pub async fn permits_are_bounded_and_go_to_whoever_waited_longest(it: &Subject) {
    let mut pushes = it.listen(2).await;
    let epoch = it.renew(1, Position::default()).await.head.epoch;
    assert_eq!(it.permits(permit_request(2, epoch, 1, 0, 1)).await, Grant::Refused, "not present");
    let permits = vec![("db".into(), 1)];
    it.store
        .renew(&Renewal {
            node: 2,
            liveness: LONG,
            longest: LONG,
            from: Position::default(),
            permits,
        })
        .await
        .unwrap();
    assert_eq!(
        it.permits(permit_request(1, epoch ^ 1, 1, 0, 9)).await,
        Grant::Refused,
        "another epoch"
    );
    assert_eq!(it.permits(permit_request(1, epoch, 2, 0, 3)).await, granted(&[3], 0));
    assert_eq!(it.permits(permit_request(1, epoch, 1, 0, 0)).await, Grant::Refused, "late");

    assert_eq!(it.permits(permit_request(2, epoch, 2, 1, 1)).await, granted(&[0], 0));
    assert_eq!(it.permits(permit_request(1, epoch, 3, 2, 1)).await, granted(&[0], 0), "set aside");
    pushes.expect(Push::Permits).await;
    assert_eq!(it.permits(permit_request(2, epoch, 3, 1, 1)).await, granted(&[1], 0));
    it.store.leave(2).await.unwrap();
    assert_eq!(it.permits(permit_request(1, epoch, 4, 2, 9)).await, granted(&[2], 0));
}

pub async fn permits_keep_to_the_rate(it: &Subject) {
    let epoch = it.renew(1, Position::default()).await.head.epoch;
    let started = std::time::Instant::now();
    let mut granted = 0;
    for serial in 1..=50 {
        let request =
            PermitRequest { per_second: Some(40), ..permit_request(1, epoch, serial, 0, 4) };
        let Grant::Permits { granted: more, .. } = it.permits(request).await else {
            panic!("refused")
        };
        granted += more[0];
    }
    assert!((2..=3 + started.elapsed().as_millis() as u32 / 25).contains(&granted), "{granted}");
}

pub async fn blobs_can_be_read_in_part_and_deleted(it: &Subject) {
    let blob = key("blob");
    it.store.write_blob(&blob, b"abcdef", Some(LONG)).await.unwrap();
    assert_eq!(it.store.read_blob(&blob, None).await.unwrap(), b"abcdef");
    assert_eq!(it.store.read_blob(&blob, Some(2)).await.unwrap(), b"ab");
    it.store.delete(std::slice::from_ref(&blob)).await.unwrap();
    assert_eq!(it.store.read_blob(&blob, None).await.unwrap(), b"");
    it.store.write_blob(&blob, b"brief", Some(Duration::from_millis(5))).await.unwrap();
    eventually_async("it expires", async || {
        it.store.read_blob(&blob, None).await.unwrap().is_empty()
    })
    .await;
}

pub async fn a_node_from_another_epoch_holds_every_permit_until_it_reports(it: &Subject) {
    let from = it.renew(2, Position::default()).await.head;
    (it.flush)();
    let permits = vec![("db".into(), 0)];
    let renewal = Renewal { node: 2, liveness: LONG, longest: LONG, from, permits };
    it.store.renew(&renewal).await.unwrap();
    let epoch = it.renew(1, from).await.head.epoch;
    assert_eq!(it.permits(permit_request(1, epoch, 1, 0, 4)).await, granted(&[0], 0));
    it.permits(permit_request(2, epoch, 1, 1, 0)).await;
    assert_eq!(it.permits(permit_request(1, epoch, 2, 0, 4)).await, granted(&[3], 0));
}
