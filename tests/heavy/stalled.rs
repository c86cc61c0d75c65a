//! Thousands of readers that stop reading.

use crate::*;

/// With `frozen`, the reader has granted client-go's windows and then stopped reading its socket.
async fn stalled_readers_stay_within_the_bound(frozen: bool) {
    let _alone = run_alone().await;
    let (rig, client) = Rig::running(1, &LONG_TIMEOUTS).await;
    let mut watch = Watch::open(&client).await;
    let release = CancellationToken::new();
    rig.cluster.script(Script::new("GET", "/mock/bytes/50000000", Action::Hold(release.clone())).always());
    let peak = PeakUsage::of(rig.serving());
    let reader = SlowReader::connect(&rig, &rig.login, if frozen { 4 << 20 } else { 1000 }).await;
    let _stalled: Vec<_> = (0..2500).map(|_| reader.get("/mock/bytes/50000000")).collect();
    rig.until_received("GET", "/mock/bytes/", 2500).await;
    reader.freeze(frozen);
    release.cancel();
    // The servers share this thread with the test, so each step has its own limit, and the whole a longer one.
    let began = Instant::now();
    while rig.cluster.streamed() <= 900 << 20 {
        assert!(began.elapsed() < 5 * WAIT_LIMIT, "gave up waiting until more than the bound has been sent");
        rig.renew(&client).await;
        watch.hears(&rig).await;
        assert_eq!(get(&client, "/mock/bytes/1000000").await.body().len(), 1_000_000);
        assert!(peak.memory() < 256 << 10, "{} KiB are held", peak.memory());
    }
}

#[tokio::test]
async fn thousands_of_stalled_readers_stay_within_the_bound_and_hold_up_nobody() {
    stalled_readers_stay_within_the_bound(false).await;
}

#[tokio::test]
async fn a_frozen_reader_of_thousands_of_responses_stays_within_the_bound_and_holds_up_nobody() {
    stalled_readers_stay_within_the_bound(true).await;
}
