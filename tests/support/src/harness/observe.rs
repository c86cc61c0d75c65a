//! What a proxy says about itself: `status`, the journal's records and the metrics.

use std::net::SocketAddr;
use std::time::Instant;

use leasegate::mock::MockServer;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use super::rig::Rig;
use super::wait::{WAIT_LIMIT, ms, soon, until};

impl Rig {
    pub async fn try_status(&self) -> Option<Value> {
        serde_json::from_str(&self.ask(&["status", "--json"]).await.stdout).ok()
    }

    pub async fn status(&self) -> Value {
        self.try_status().await.expect("no status")
    }

    pub async fn until_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let start = Instant::now();
        loop {
            match self.try_status().await {
                Some(status) if holds(&status) => return status,
                status => assert!(start.elapsed() < WAIT_LIMIT, "gave up waiting until {what}: {}", json!(status)),
            }
            sleep((start.elapsed() / 4).clamp(ms(80), ms(300))).await;
        }
    }

    /// Waits until every server is healthy and the best one is active.
    pub async fn settle(&self) {
        self.until_status("all servers are healthy", |status| {
            self.cluster.servers.iter().all(|server| backend_entry(status, server)["state"] == "healthy")
                && status["backends"][0]["active"] == true
        })
        .await;
    }

    /// Waits for `server` to reach `state`, and returns its entry in `status`.
    pub async fn until_state(&self, server: &MockServer, state: &str) -> Value {
        let what = format!("{} is {state}", server.address());
        backend_entry(&self.until_status(&what, |status| backend_entry(status, server)["state"] == state).await, server)
    }

    pub async fn until_left(&self, server: &MockServer) {
        let address = server.address().to_string();
        self.until_status("another backend is active", |status| {
            status["active"].is_string() && status["active"] != address
        })
        .await;
    }

    pub async fn backend(&self, server: &MockServer) -> Value {
        backend_entry(&self.status().await, server)
    }

    pub async fn active(&self) -> MockServer {
        self.cluster.server(self.status().await["active"].as_str().unwrap()).unwrap()
    }

    /// The servers, best first.
    pub async fn ranked<const N: usize>(&self) -> [MockServer; N] {
        let status = self.status().await;
        std::array::from_fn(|rank| self.cluster.server(status["backends"][rank]["address"].as_str().unwrap()).unwrap())
    }

    pub async fn listener(&self) -> SocketAddr {
        self.status().await["listen"].as_str().unwrap().parse().unwrap()
    }

    /// The whole lines of this `kind` in the client's series.
    pub fn records(&self, kind: &str) -> Vec<Value> {
        self.records_in("client", kind)
    }

    pub fn records_in(&self, series: &str, kind: &str) -> Vec<Value> {
        let text = self.journal_text(series);
        text.lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|record| record["kind"] == kind)
            .collect()
    }

    /// How often the active backend has changed.
    pub fn moves_since(&self, since: jiff::Timestamp) -> usize {
        let time = |record: &Value| record["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
        self.records("active").iter().filter(|record| time(record) > since).count()
    }

    /// Waits for `count` lease records, and asserts that there are no more.
    pub async fn lease_records(&self, count: usize) -> Vec<Value> {
        until("the journal has the lease requests", async || self.records("lease").len() >= count).await;
        let records = self.records("lease");
        assert_eq!(records.len(), count);
        records
    }

    /// The whole HTTP response of the metrics port.
    pub async fn scrape(&self, method: &str, path: &str) -> String {
        let mut socket = tokio::net::TcpStream::connect(self.metrics.unwrap()).await.unwrap();
        let request = format!("{method} {path} HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n");
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut text = String::new();
        soon("the metrics", socket.read_to_string(&mut text)).await.unwrap();
        text
    }

    /// The sum of the series of `leasegate_NAME`. `selector` is the name, and may go on with the start of the labels,
    /// as in `refused_total{reason="body"`. A metric that is not served fails the test.
    pub async fn metric(&self, selector: &str) -> f64 {
        let text = self.scrape("GET", "/metrics").await;
        let prefix = format!("leasegate_{selector}");
        let matches = |line: &&str| {
            line.strip_prefix(&prefix).is_some_and(|rest| selector.contains('{') || rest.starts_with([' ', '{']))
        };
        let values: Vec<f64> =
            text.lines().filter(matches).map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
        assert!(!values.is_empty(), "the proxy serves no metric {prefix}:\n{text}");
        values.iter().sum()
    }
}

fn backend_entry(status: &Value, server: &MockServer) -> Value {
    let mut backends = status["backends"].as_array().unwrap().iter();
    backends.find(|backend| backend["address"] == server.address().to_string()).cloned().unwrap_or_default()
}
