//! The contract for the log, presence, permits and blobs.

use super::*;

pub async fn the_log_is_consecutive_and_pushed(it: &Subject) {
    let (mut reader, mut writer) = (it.listen(1).await, it.listen(WRITER).await);
    let start = it.renew(1, Position::default()).await;
    assert_eq!(start.records, Records::Gap(vec![]));
    assert!(start.time.duration_since(Timestamp::now()).unsigned_abs() < LONG);
    let first = it.append(b"one", &[]).await.at;
    let at = it.append(b"two", &["rate"]).await.at;
    assert_eq!(at, Position { index: 2, ..start.head });
    reader.expect(Push::Round { from: start.head, to: 1, records: vec![b"one".into()] }).await;
    it.store.report(1, first).await.unwrap();
    reader.expect(Push::Round { from: first, to: 2, records: vec![b"two".into()] }).await;
    it.store.report(1, at).await.unwrap();
    writer.expect(Push::Confirmed(at)).await;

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
    assert!(matches!(it.store.read_log(start).await.unwrap(), Records::Gap(_)));
    let page = it.store.read_log(Position { index: 1, ..start }).await.unwrap();
    assert!(matches!(page, Records::Following(records) if records.len() == 1));
}

pub async fn a_round_waits_for_every_present_node_and_gathers_the_next(it: &Subject) {
    let mut pushes = it.listen(1).await;
    let start = it.renew(1, Position::default()).await.head;
    it.renew(2, Position::default()).await;
    let first = it.append(b"one", &[]).await;
    assert!(first.presence_left > LONG / 2 && first.presence_left <= LONG);
    it.append(b"two", &[]).await;
    it.append(b"three", &[]).await;

    it.store.report(1, start).await.unwrap();
    it.store.report(1, Position { epoch: start.epoch ^ 1, index: 9 }).await.unwrap();
    assert_eq!(it.awaited().await, [1, 2], "neither report reaches the round's end");
    it.store.report(1, first.at).await.unwrap();
    let behind = it.renew(2, start).await;
    assert_eq!((behind.confirmed, behind.report_due, it.awaited().await), (0, true, vec![2]));

    // A renewal reports too.
    assert_eq!(it.renew(2, first.at).await.confirmed, 1);
    let records = vec![b"two".into(), b"three".into()];
    pushes.expect(Push::Round { from: first.at, to: 3, records }).await;
    assert_eq!(it.awaited().await, [1, 2]);
}

pub async fn a_round_ends_without_a_node_that_leaves_or_runs_out_of_presence(it: &Subject) {
    let mut pushes = it.listen(WRITER).await;
    it.renew(2, Position::default()).await;
    let at = it.append(b"x", &[]).await.at;
    it.store.leave(2).await.unwrap();
    pushes.expect(Push::Confirmed(at)).await;

    let (name, liveness) = ("db-1".into(), Duration::from_millis(200));
    let brief = Renewal {
        node: 3,
        name,
        understands: 4,
        liveness,
        longest: 2 * LONG,
        ..Renewal::default()
    };
    it.store.renew(&Renewal { liveness: LONG, ..brief.clone() }).await.unwrap();
    let present = PresentNode { node: 3, name: "db-1".into(), understands: 4, report_due: false };
    assert_eq!(it.store.nodes().await.unwrap(), [present]);
    let receipt = it.append(b"x", &[]).await;
    assert_eq!(receipt.longest, 2 * LONG);
    it.store.renew(&brief).await.unwrap();
    let is_confirmed = async || it.renew(1, receipt.at).await.confirmed == receipt.at.index;
    eventually_async("the brief presence ends", is_confirmed).await;
}

pub async fn a_record_is_taken_only_from_a_writer_that_has_read_the_catalog(it: &Subject) {
    let declare = async |catalog, declarations: &[&str]| {
        let declare = declarations.iter().map(|text| text.as_bytes().into()).collect();
        let renewal = Renewal { node: 1, liveness: LONG, catalog, declare, ..Renewal::default() };
        it.store.renew(&renewal).await.unwrap().catalog
    };
    let append =
        async |catalog| it.store.append(&Append { catalog, ..Append::default() }).await.unwrap();
    let first = declare(Position::default(), &["a", "b", "a"]).await;
    assert_eq!((first.declarations, first.end.index), (vec![b"a".into(), b"b".into()], 2));
    assert!(matches!(append(first.end).await, Appended::Done(_)));

    let second = declare(first.end, &["b", "c"]).await;
    assert_eq!(second.declarations, [b"c"]);
    assert!(matches!(append(first.end).await, Appended::CatalogUnread(page) if page == second));
    (it.flush)();
    assert!(
        matches!(append(second.end).await, Appended::CatalogUnread(page) if page.end.index == 0)
    );
}

pub async fn permits_are_bounded_and_go_to_whoever_waited_longest(it: &Subject) {
    let mut pushes = it.listen(2).await;
    let epoch = it.renew(1, Position::default()).await.head.epoch;
    assert_eq!(it.permits(permit_request(2, epoch, 1, 0, 1)).await, Grant::Refused, "not present");
    let permits = vec![("db".into(), 1)];
    it.store
        .renew(&Renewal { node: 2, liveness: LONG, longest: LONG, permits, ..Renewal::default() })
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
    let renewal =
        Renewal { node: 2, liveness: LONG, longest: LONG, from, permits, ..Renewal::default() };
    it.store.renew(&renewal).await.unwrap();
    let epoch = it.renew(1, from).await.head.epoch;
    assert_eq!(it.permits(permit_request(1, epoch, 1, 0, 4)).await, granted(&[0], 0));
    it.permits(permit_request(2, epoch, 1, 1, 0)).await;
    assert_eq!(it.permits(permit_request(1, epoch, 2, 0, 4)).await, granted(&[3], 0));
}
