//! Disks that really hang or fill. The API servers are mocks, since nothing here depends on them.

use support::harness;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use self::harness::*;

/// A mount namespace for the proxy, held by one process. The test stays outside, and sees the files underneath.
struct Disk(Process);

impl Disk {
    /// Serves all of the rig's files, and `/etc/hosts`, through a FUSE daemon that can be stopped.
    async fn that_can_hang(rig: &mut Rig) -> Self {
        rig.write("hosts", format!("{} api.test\n", rig.cluster.servers[0].address().ip()));
        rig.add_backend(format!("api.test:{}", rig.cluster.servers[0].address().port()));
        let disk =
            Self::mount(rig, "exec bindfs -f -o kernel_cache,attr_timeout=0,entry_timeout=0 \"$0\" \"$0\"", "").await;
        let mut command = isolated("nsenter");
        command.args(["-m", "-t", &disk.0.first().to_string(), "mount", "--bind", &rig.name("hosts"), "/etc/hosts"]);
        assert!(Process::spawn(command, &rig.path("log")).exit().await.success());
        disk
    }

    /// A state directory of 1 MiB.
    async fn that_can_fill(rig: &mut Rig) -> Self {
        fs::create_dir(rig.path("state")).unwrap();
        Self::mount(rig, "mount -t tmpfs -o size=1m,mode=700 small \"$0\" && exec sleep 600", "state").await
    }

    async fn mount(rig: &mut Rig, script: &str, name: &str) -> Self {
        let point = rig.name(name).trim_end_matches('/').to_owned();
        let mut command = isolated("unshare");
        command.args(["--mount", "--propagation", "private", "sh", "-c", script, &point]);
        let disk = Self(Process::spawn(command, &rig.path("log")));
        let pid = disk.0.first();
        until("it is mounted", async || fs::read_to_string(format!("/proc/{pid}/mounts")).unwrap().contains(&point))
            .await;
        rig.environment.push(("DISK", pid.to_string()));
        rig.prelude = Some(r#"exec nsenter -m -t "$DISK" "$@""#);
        rig.serve_metrics();
        disk
    }

    /// The path by which the test reaches a file inside the proxy's mount namespace.
    fn path(&self, rig: &Rig, name: &str) -> String {
        format!("/proc/{}/root{}", self.0.first(), rig.name(name))
    }

    async fn leasegate(&self, rig: &Rig, arguments: &[&str]) -> Output {
        leasegate(&[arguments, &["--state-dir", &self.path(rig, "state")]].concat()).await
    }

    async fn start(&self, rig: &mut Rig) -> MockCaller {
        rig.spawn();
        until("all servers are healthy", async || {
            let status = self.leasegate(rig, &["status", "--json"]).await.stdout;
            status.matches(r#""state": "healthy""#).count() == rig.cluster.servers.len()
        })
        .await;
        rig.write("state/kubeconfig", fs::read_to_string(self.path(rig, "state/kubeconfig")).unwrap());
        rig.client().await
    }

    fn hang(&self) {
        signal(self.0.first(), Signal::STOP);
    }

    fn recover(&self) {
        signal(self.0.first(), Signal::CONT);
    }
}

/// Returns how many renewals it made.
async fn renew_for(rig: &Rig, client: &MockCaller, time: Duration) -> usize {
    let before = rig.seen("PUT", LEASE).len();
    rig.renew_for(client, time).await;
    rig.seen("PUT", LEASE).len() - before
}

/// Kills the serving process, and returns the client's connection to the next.
async fn replace_serving(rig: &Rig, client: &MockCaller) -> MockCaller {
    signal(rig.serving(), Signal::KILL);
    assert!(soon("the old connection to end", client.get(SERVICES)).await.is_err());
    rig.client().await
}

fn counted_as_dropped(journal: &str) -> usize {
    let records = journal.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    records.filter(|record| record["kind"] == "dropped").map(|record| record["count"].as_u64().unwrap() as usize).sum()
}

#[tokio::test]
async fn a_disk_that_hangs_under_every_file_costs_no_renewal_no_process_and_no_record() {
    let mut rig = Rig::new(2, &[]).await;
    fs::copy(binary(), rig.path("leasegate")).unwrap();
    rig.environment.push(("COPY", rig.name("leasegate")));
    let disk = Disk::that_can_hang(&mut rig).await;
    rig.prelude = Some(r#"shift; exec nsenter -m -t "$DISK" "$COPY" "$@""#);
    let client = disk.start(&mut rig).await;
    let size = fs::metadata(binary()).unwrap().len();
    until("the whole binary has been read", async || {
        let io = fs::read_to_string(format!("/proc/{}/io", disk.0.first())).unwrap();
        io.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >= size
    })
    .await;
    let active = served_by(&get(&client, SERVICES).await);

    disk.hang();
    let mut renewals = renew_for(&rig, &client, ms(5000)).await;
    rig.cluster.server(&active.to_string()).unwrap().fail(MockFault::Terminated);
    let other = Login::certificate(&rig.cluster.client_ca().client(NODE).unwrap());
    let newcomer = rig.client().await;
    let (stranger, status, more) =
        tokio::join!(rig.user_with(&other), disk.leasegate(&rig, &["status"]), renew_for(&rig, &newcomer, ms(10_000)));
    renewals += more;
    assert_eq!(stranger, None);
    assert_mentions(&status.stderr, &["disk"]);
    assert_mentions(&rig.scrape("GET", "/livez").await, &["200 OK"]);
    assert_mentions(&rig.log(), &["state does not answer", "credentials does not", "config file does not"]);

    disk.recover();
    rig.lease_records(renewals).await;
    assert_eq!(rig.metric("restarts_total").await, 0.0);
}

#[tokio::test]
async fn a_serving_process_that_dies_on_a_hung_disk_is_replaced_by_one_that_serves() {
    let mut rig = Rig::new(3, &[]).await;
    let disk = Disk::that_can_hang(&mut rig).await;
    let mut client = disk.start(&mut rig).await;
    let [entry, drained, last] = [0, 1, 2].map(|index| rig.cluster.servers[index].clone());
    assert!(disk.leasegate(&rig, &["drain", &drained.address().to_string()]).await.success);

    disk.hang();
    entry.fail(MockFault::Terminated);
    let mut renewals = 0;
    for _ in 0..2 {
        renewals += renew_for(&rig, &client, ms(2000)).await;
        client = replace_serving(&rig, &client).await;
        until("the drain holds", async || served_by(&get(&client, SERVICES).await) == last.address()).await;
    }
    renewals += renew_for(&rig, &client, ms(4000)).await;
    assert_eq!(rig.metric("restarts_total").await, 2.0);

    disk.recover();
    until("each renewal has a line or is counted", async || {
        rig.records("lease").len() + counted_as_dropped(&rig.journal_text("client")) >= renewals
    })
    .await;
    until("status answers again", async || disk.leasegate(&rig, &["status"]).await.success).await;
}

#[tokio::test]
async fn a_plugin_on_a_hung_disk_holds_up_no_client_no_check_and_no_shutdown() {
    let mut rig = Rig::new(1, &[]).await;
    let token = rig.cluster.token(NODE);
    rig.login = Login::token(&token);
    let status = json!({"token": token, "expirationTimestamp": jiff::Timestamp::now() + ms(120_000)});
    rig.write("plugin", format!("#!/bin/sh\necho '{}'\n", json!({"status": status})));
    fs::set_permissions(rig.path("plugin"), PermissionsExt::from_mode(0o700)).unwrap();
    rig.write("kubelet.conf", rig.kubeconfig().user(json!({"exec": {"command": "./plugin"}})));
    let disk = Disk::that_can_hang(&mut rig).await;
    let client = disk.start(&mut rig).await;

    disk.hang();
    // A new serving process runs the plugin at once.
    let client = replace_serving(&rig, &client).await;
    rig.renew_for(&client, ms(4000)).await;
    rig.until_asked("/readyz", 1).await;
    assert_eq!(rig.metric("restarts_total").await, 1.0);
    rig.stop().await;
}

#[tokio::test]
async fn a_disk_that_is_full_while_the_serving_process_is_replaced_leaves_a_hole_and_blames_no_client() {
    let mut rig = Rig::new(1, &[]).await;
    let disk = Disk::that_can_fill(&mut rig).await;
    let client = disk.start(&mut rig).await;
    let mut renewals = renew_for(&rig, &client, ms(2000)).await;

    let filler = disk.path(&rig, "state/filler");
    assert!(fs::write(&filler, vec![1; 2 << 20]).is_err());
    renewals += renew_for(&rig, &client, ms(9000)).await;
    // Time for the journal to try, and fail, to write the last of those renewals.
    sleep(ms(1000)).await;
    let client = replace_serving(&rig, &client).await;
    renewals += renew_for(&rig, &client, ms(2000)).await;
    fs::remove_file(&filler).unwrap();
    renewals += renew_for(&rig, &client, ms(2000)).await;
    rig.stop().await;

    let report = disk.leasegate(&rig, &["report", "--json"]).await.stdout;
    let incidents = serde_json::from_str::<Value>(&report).unwrap()["incidents"].take();
    let verdicts: Vec<_> = incidents.as_array().unwrap().iter().map(|incident| &incident["verdict"]).collect();
    assert_eq!(verdicts, ["records_missing"], "{report}");
    let journal = fs::read_to_string(disk.path(&rig, "state/journal/client-00000001.jsonl")).unwrap();
    assert!(journal.matches(r#""method":"PUT""#).count() + counted_as_dropped(&journal) >= renewals, "{journal}");
}
