//! The proxy never lends its identity, and never talks to a server that it has not verified.

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

#[tokio::test]
async fn the_client_goes_upstream_as_itself_over_both_protocols() {
    let (rig, _) = Rig::running(1, &[]).await;
    for protocol in [Protocol::Http2, Protocol::Http1] {
        let client = rig.connect(&rig.login, protocol).await.unwrap();
        assert_eq!(rig.user_of(&client).await.as_deref(), Some(NODE));
        rig.renew(&client).await;
    }
}

#[tokio::test]
async fn a_caller_with_no_certificate_is_anonymous_in_every_class_of_request() {
    let (rig, client) = Rig::running(2, &[]).await;
    rig.renew(&client).await;
    rig.cluster.clear_log();
    for protocol in [Protocol::Http2, Protocol::Http1] {
        let stranger = rig.connect(&Login::default(), protocol).await.unwrap();
        let reads = [LEASE, SERVICES, &format!("{SERVICES}?watch=true"), &format!("{POD}/log")]
            .map(|path| request("GET", path, ""));
        for request in reads.into_iter().chain([rig.lease_put(""), new_event("a")]) {
            let answer = call(&stranger, request).await;
            assert_eq!(answer.status(), 403, "{answer:?}");
            assert_mentions(parsed(&answer)["message"].as_str().unwrap(), &["system:anonymous"]);
        }
    }
    let mut upgrade = request("GET", &format!("{POD}/exec"), "");
    upgrade.headers_mut().insert("connection", "Upgrade".parse().unwrap());
    upgrade.headers_mut().insert("upgrade", "websocket".parse().unwrap());
    assert_eq!(call(&rig.connect(&Login::default(), Protocol::Http1).await.unwrap(), upgrade).await.status(), 403);
    assert!(rig.cluster.seen(|request| !request.is_own() && request.certificate.is_some()).is_empty());
}

#[tokio::test]
async fn token_callers_keep_their_own_users_on_connections_that_nobody_shares() {
    let (rig, client) = Rig::running(1, &[]).await;
    let mut callers = vec![(NODE, client)];
    for user in ["alice", "bob"] {
        callers.push((user, rig.connect(&Login::token(&rig.cluster.token(user)), Protocol::Http2).await.unwrap()));
    }
    for (user, caller) in callers.iter().cycle().take(9) {
        assert_eq!(rig.user_of(caller).await.as_deref(), Some(*user));
        get(caller, LEASE).await;
    }
    let mut owners = HashMap::new();
    for request in rig.cluster.seen(|_| true) {
        assert_eq!(request.certificate.is_some(), request.user.as_deref() == Some(NODE), "{request:?}");
        assert_eq!(*owners.entry(request.connection).or_insert(request.user.clone()), request.user);
    }
}

#[tokio::test]
async fn a_bad_token_gets_the_servers_401_and_disturbs_nobody() {
    let (rig, client) = Rig::running(2, &[]).await;
    let mut watch = Watch::open(&client).await;
    let active = rig.active().await;
    let stranger = rig.connect(&Login::token("wrong"), Protocol::Http2).await.unwrap();
    for path in [LEASE, SERVICES].repeat(5) {
        assert_eq!(get(&stranger, path).await.status(), 401);
    }
    watch.hears(&rig).await;
    assert_eq!(served_by(&get(&client, LEASE).await), active.address());
}

#[tokio::test]
async fn any_other_certificate_is_refused() {
    let (rig, _) = Rig::running(1, &[]).await;
    let ca = rig.cluster.client_ca();
    let others = [
        ca.client("system:node:worker-2").unwrap(),
        ca.client(NODE).unwrap(),
        Authority::new("elsewhere").unwrap().client(NODE).unwrap(),
        // The client's own certificate, in the hands of someone who lacks its key.
        Identity { chain: rig.identity.chain.clone(), key: ca.client(NODE).unwrap().key },
    ];
    for old_tls in [false, true] {
        for other in &others {
            for token in [None, Some(rig.cluster.token("alice"))] {
                assert_eq!(rig.user_with(&Login { certificate: Some(other.clone()), token, old_tls }).await, None);
            }
        }
    }
    assert!(rig.seen("GET", "").is_empty());
    for old_tls in [false, true] {
        assert_eq!(rig.user_with(&Login { old_tls, ..rig.login.clone() }).await.as_deref(), Some(NODE));
    }
}

#[tokio::test]
async fn the_kubeconfigs_token_is_never_added_to_a_callers_request() {
    let mut rig = Rig::new(1, &[]).await;
    rig.login = Login::token(&rig.cluster.token(NODE));
    rig.write("kubelet.conf", rig.kubeconfig().user(json!({"token": rig.login.token})));
    let client = rig.start_and_settle().await;
    assert_eq!(rig.user_of(&client).await.as_deref(), Some(NODE));
    assert_eq!(rig.user_with(&Login::default()).await.as_deref(), Some("system:anonymous"));
    assert_eq!(rig.user_with(&Login::certificate(&rig.identity)).await, None);
}

#[tokio::test]
async fn headers_pass_both_ways_and_the_proxy_adds_none_to_a_request() {
    let (rig, client) = Rig::running(1, &[]).await;
    for path in [LEASE, SERVICES] {
        let asked = Request::get(format!("{path}?pretty=true&x=a%2Fb")).header("audit-id", "7").header("x-two", "a");
        let answer = call(&client, asked.header("x-two", "b").body(full("")).unwrap()).await;
        assert_eq!(answer.headers()["audit-id"], "7");
        let request = rig.seen("GET", path).remove(0);
        assert_eq!(request.uri.query(), Some("pretty=true&x=a%2Fb"));
        assert_eq!(request.headers.get_all("x-two").iter().collect::<Vec<_>>(), ["a", "b"]);
        let mut names: Vec<_> = request.headers.keys().map(http::HeaderName::as_str).collect();
        names.sort_unstable();
        assert_eq!(names, ["audit-id", "user-agent", "x-two"]);
    }
}

#[tokio::test]
async fn a_server_with_the_wrong_name_or_authority_is_sent_nothing() {
    let mut rig = Rig::new(2, &[]).await;
    let own = rig.cluster.server_ca();
    let foreign = Authority::new("elsewhere").unwrap();
    rig.cluster.servers[0].present(&foreign.serving(&["127.0.0.11", "kubernetes.default.svc"]).unwrap(), true).unwrap();
    rig.cluster.servers[1].present(&own.serving(&["some-pod.default.svc"]).unwrap(), true).unwrap();
    rig.add_backend(rig.cluster.servers[1].address());
    rig.start().await;
    for login in [rig.login.clone(), Login::token("secret")] {
        let caller = rig.connect(&login, Protocol::Http2).await.unwrap();
        for path in [LEASE, SERVICES] {
            assert_mentions(&own_error(&get(&caller, path).await), &["certificate"]);
        }
    }
    assert!(rig.cluster.seen(|_| true).is_empty());
    rig.until_status("both are untrusted", |status| {
        (0..2).all(|rank| status["backends"][rank]["cause"] == "untrusted")
    })
    .await;
}

#[tokio::test]
async fn the_written_kubeconfig_is_the_same_user_at_the_proxy_and_stays_put() {
    let mut rig = Rig::new(1, &[]).await;
    rig.listen = free_address().to_string();
    let original = rig.read("kubelet.conf");
    rig.start().await;
    let written: Value = serde_saphyr::from_str(&rig.read("state/kubeconfig")).unwrap();
    assert_eq!(written["users"][0]["user"], rig.kubeconfig().user);
    assert_eq!(written["clusters"][0]["cluster"]["server"], format!("https://{}", rig.listen));

    let metadata = |rig: &Rig, name| std::fs::metadata(rig.path(name)).unwrap();
    let files = ["state/kubeconfig", "state/serving.pem"];
    for name in files.into_iter().chain(["state"]) {
        assert_eq!(metadata(&rig, name).permissions().mode() & 0o077, 0, "{name} is not private");
    }
    let before = files.map(|name| metadata(&rig, name).modified().unwrap());
    rig.stop().await;
    rig.start().await;
    assert_eq!(files.map(|name| metadata(&rig, name).modified().unwrap()), before);
    assert_eq!(rig.read("kubelet.conf"), original);
}

#[tokio::test]
async fn the_serving_certificate_outlasts_a_wrong_clock_and_years_of_uptime() {
    let (rig, _) = Rig::running(1, &[]).await;
    let stream = rig.login.handshake(&rig.path("state/kubeconfig"), Protocol::Http2).await.unwrap();
    for der in stream.get_ref().1.peer_certificates().unwrap() {
        let validity = x509_parser::parse_x509_certificate(der).unwrap().1.validity().clone();
        assert!(validity.not_before.timestamp() <= 0, "a board with no clock boots in 1970");
        assert!(validity.not_after.to_datetime().year() >= 2100);
    }
}
