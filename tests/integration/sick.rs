//! A sick node costs no renewal: files that never open, a log that nobody reads, and a huge config file.
//! Disks that really hang or fill need root, and are in `tests/real/sick.rs`.

use std::fs::{self, File};
use std::io::{Read, Write};

use rustix::fs::{Mode, OFlags};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::harness::*;

/// Puts a named pipe in a file's place. Opening it waits for ever, as on a disk that hangs.
fn replace_with_fifo(rig: &Rig, name: &str) {
    rustix::fs::mkfifoat(rustix::fs::CWD, rig.path("pipe"), Mode::RWXU).unwrap();
    fs::rename(rig.path("pipe"), rig.path(name)).unwrap();
}

/// A pipe called `stderr` that is full. Reading the result makes room.
fn full_pipe(rig: &Rig) -> File {
    replace_with_fifo(rig, "stderr");
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut pipe = File::from(rustix::fs::open(rig.path("stderr"), flags, Mode::empty()).unwrap());
    assert!(pipe.write_all(&vec![b'\n'; 2 << 20]).is_err());
    pipe
}

async fn read_until(pipe: &mut File, words: &str) {
    let mut output = Vec::new();
    until(&format!("standard error has {words:?}"), async || {
        _ = pipe.read_to_end(&mut output);
        String::from_utf8_lossy(&output).contains(words)
    })
    .await;
}

async fn kill_serving(rig: &Rig) {
    let serving = rig.serving();
    signal(serving, Signal::KILL);
    until("it is dead", async || !is_alive(serving)).await;
}

async fn until_warning(rig: &Rig, words: &str) -> Value {
    rig.until_status(&format!("it warns of {words:?}"), |status| status["warnings"].to_string().contains(words)).await
}

#[tokio::test]
async fn files_that_hang_are_reported_and_cost_no_renewal_and_no_process() {
    let (rig, client) = Rig::running(2, &[]).await;
    for name in ["config.yaml", "kubelet.conf"] {
        replace_with_fifo(&rig, name);
    }
    let other = Login::certificate(&rig.cluster.client_ca().client(NODE).unwrap());
    let (stranger, ()) = tokio::join!(rig.user_with(&other), rig.renew_for(&client, ms(4000)));
    assert_eq!(stranger, None);
    rig.renew(&rig.client().await).await;
    until_warning(&rig, "under the config file does not answer").await;
    assert_eq!(until_warning(&rig, "under the credentials does not answer").await["restarts"], 0);
}

#[tokio::test]
async fn a_config_file_that_hangs_holds_up_no_new_certificate() {
    let (rig, _) = Rig::running(1, &[]).await;
    replace_with_fifo(&rig, "config.yaml");
    sleep(ms(500)).await;
    let next = rig.cluster.client_ca().client(NODE).unwrap();
    rig.rotate_to(&next);
    assert_eq!(rig.user_with(&Login::certificate(&next)).await.as_deref(), Some(NODE));
}

#[tokio::test]
async fn a_successor_needs_no_file_for_its_credentials_backends_and_drains() {
    let (rig, _) = Rig::running(3, &[]).await;
    let [entry, drained, last] = [0, 1, 2].map(|index| rig.cluster.servers[index].clone());
    assert!(rig.ask(&["drain", &drained.address().to_string()]).await.success);
    until("the drain is stored", async || rig.read("state/drains.json").contains(&drained.address().to_string())).await;
    for name in ["config.yaml", "kubelet.conf", "state/serving.pem", "state/backends.json", "state/drains.json"] {
        replace_with_fifo(&rig, name);
    }
    entry.fail(MockFault::Terminated);
    for restarts in 1..=2 {
        kill_serving(&rig).await;
        rig.renew(&rig.client().await).await;
        rig.until_status("it has restarted", |status| status["restarts"] == restarts).await;
        rig.until_state(&drained, "draining").await;
        rig.until_status("the healthy one is active", |status| status["active"] == json!(last.address())).await;
    }
}

#[tokio::test]
async fn a_successor_keeps_its_settings_and_its_token_when_their_files_are_gone() {
    let mut rig = Rig::new(1, &[("bypass_after", "1s")]).await;
    let token = rig.cluster.token(NODE);
    rig.login = Login::token(&token);
    rig.write("token", &token);
    rig.write("kubelet.conf", rig.kubeconfig().user(json!({"tokenFile": "token"})));
    rig.start_and_settle().await;
    let key = rig.read("state/serving.pem");
    for name in ["token", "config.yaml", "state/serving.pem"] {
        fs::remove_file(rig.path(name)).unwrap();
    }
    kill_serving(&rig).await;
    rig.renew(&rig.client().await).await;
    until_warning(&rig, "no lease request for over 1s").await;
    assert_eq!(rig.status().await["renewals"], 1, "the client was taken for a stranger");
    until("the serving key is written again", async || rig.read("state/serving.pem") == key).await;
}

#[tokio::test]
async fn a_dead_process_whose_sockets_stay_open_is_replaced_and_its_client_is_disconnected() {
    let mut rig = Rig::new(1, &[("hang_limit", "5m")]).await;
    rig.start().await;
    rig.settle().await;
    let held = || descriptors(rig.process().first());
    let before = held();
    let client = rig.client().await;
    rig.renew(&client).await;
    until("the supervisor has a copy of the client's socket", async || held() > before).await;
    // A thread that is stuck on a disk keeps every descriptor open. So do these copies.
    let process = pidfd_open(rig.serving(), PidfdFlags::empty()).unwrap();
    let copies: Vec<_> = (0..256).filter_map(|fd| pidfd_getfd(&process, fd, PidfdGetfdFlags::empty()).ok()).collect();
    if copies.is_empty() {
        return eprintln!("skipped: this user may not copy a child's descriptors");
    }
    kill_serving(&rig).await;
    assert!(soon("the old connection to end", client.get(SERVICES)).await.is_err());
    rig.renew(&rig.client().await).await;
}

#[tokio::test]
async fn the_supervisor_closes_its_copies_of_connections_that_have_ended() {
    let (rig, _client) = Rig::running(1, &[]).await;
    let held = || descriptors(rig.process().first());
    let before = held();
    let clients = futures_util::future::join_all((0..20).map(|_| rig.client())).await;
    until("it holds them", async || held() >= before + 20).await;
    drop(clients);
    until("it has let go", async || held() <= before + 1).await;
}

#[tokio::test]
async fn lines_that_nobody_reads_are_dropped_and_counted_in_both_processes() {
    let mut rig = Rig::new(2, &[]).await;
    let mut pipe = full_pipe(&rig);
    rig.environment.push(("PIPE", rig.name("stderr")));
    rig.prelude = Some(r#"exec 2>"$PIPE""#);
    rig.serve_metrics();
    let client = rig.start_and_settle().await;
    rig.active().await.fail(MockFault::Terminated);
    rig.renew(&client).await;
    until_warning(&rig, "nothing reads standard error").await;
    until("lines are counted", async || rig.metric("log_dropped_lines_total").await > 0.0).await;
    assert_mentions(&rig.ask(&["status"]).await.stdout, &["log lines were dropped"]);

    // The supervisor logs before it kills.
    signal(rig.serving(), Signal::STOP);
    rig.renew(&rig.client().await).await;
    let status = until_warning(&rig, "nothing reads standard error").await;
    assert_eq!(status["restarts"], 1);
    // Once the supervisor's own line has been stuck for a second, it drops the next.
    sleep(ms(1100)).await;
    let before = rig.status().await["dropped_log_lines"].as_u64().unwrap();
    kill_serving(&rig).await;
    let status = rig.until_status("it has restarted", |status| status["restarts"] == 2).await;
    assert!(status["dropped_log_lines"].as_u64() >= Some(before), "the count started again");

    read_until(&mut pipe, "did not take every line").await;
    rig.until_status("the warning is withdrawn", |status| !status["warnings"].to_string().contains("nothing reads"))
        .await;
}

#[tokio::test]
async fn a_proxy_whose_log_nobody_reads_still_stops() {
    let mut rig = Rig::new(1, &[]).await;
    let _pipe = full_pipe(&rig);
    rig.environment.push(("PIPE", rig.name("stderr")));
    rig.prelude = Some(r#"exec 2>"$PIPE""#);
    rig.start().await;
    rig.stop().await;
    assert_eq!(rig.records("stop").len(), 1);
}

#[tokio::test]
async fn a_command_waits_for_the_reader_of_its_last_line() {
    let rig = Rig::new(1, &[]).await;
    let mut pipe = full_pipe(&rig);
    let mut command = isolated("sh");
    command.args(["-c", r#"exec "$0" config "$1" 2>"$2""#, binary(), &rig.name("absent.yaml"), &rig.name("stderr")]);
    let mut process = Process::spawn(command, &rig.path("log"));
    sleep(ms(2000)).await;
    read_until(&mut pipe, "absent.yaml").await;
    assert!(!process.exit().await.success());
}

#[tokio::test]
async fn a_config_file_full_of_unknown_keys_pauses_nothing_and_floods_nothing() {
    let (rig, client) = Rig::running(1, &[]).await;
    let keys: String = (0..1000).map(|number| format!("key_{number}: 1\n")).collect();
    let config = rig.read("config.yaml") + &keys;
    // Through a pipe, loading takes as long as the test likes. It opens for writing only once the proxy reads it.
    replace_with_fifo(&rig, "config.yaml");
    let mut pipe = None;
    until("the proxy is loading the file", async || {
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        pipe = rustix::fs::open(rig.path("config.yaml"), flags, Mode::empty()).ok();
        pipe.is_some()
    })
    .await;
    rig.renew(&client).await;
    File::from(pipe.unwrap()).write_all(config.as_bytes()).unwrap();

    until("the unknown keys are logged", async || rig.log().contains("992 more")).await;
    let status = rig.status().await;
    assert_eq!(status["restarts"], 0);
    assert!(status["warnings"].to_string().len() < 2000 && rig.log().len() < 4000, "{}", rig.log());
}
