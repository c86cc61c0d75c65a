//! A watch on Services.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use hyper::body::Incoming;
use leasegate::mock::MockCaller;
use serde_json::{Value, json};

use super::requests::{request, served_by};
use super::rig::{Rig, SERVICES};
use super::wait::{ms, soon};

pub struct Watch {
    pub server: SocketAddr,
    pub opened: Instant,
    body: Incoming,
    unread: Vec<u8>,
}

#[derive(Debug, PartialEq)]
pub enum WatchItem {
    Event(Value),
    /// After this ending, client-go resumes the watch.
    CleanEnd,
    /// After this ending, client-go lists again.
    Broken(String),
}

impl Watch {
    pub async fn open(caller: &MockCaller) -> Self {
        soon("a watch", Self::try_open(caller, "")).await.unwrap()
    }

    pub async fn try_open(caller: &MockCaller, query: &str) -> anyhow::Result<Self> {
        let opened = Instant::now();
        let answer = caller.send(request("GET", &format!("{SERVICES}?watch=true{query}"), "")).await?;
        anyhow::ensure!(answer.status() == 200, "{}", answer.status());
        Ok(Self { server: served_by(&answer), opened, body: answer.into_body(), unread: Vec::new() })
    }

    pub async fn open_many(caller: &MockCaller, count: usize) -> Vec<Self> {
        futures_util::future::join_all((0..count).map(|_| Self::open(caller))).await
    }

    pub async fn next(&mut self) -> WatchItem {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                return WatchItem::Event(serde_json::from_slice(self.unread.drain(..=end).as_slice()).unwrap());
            }
            match self.body.frame().await {
                Some(Ok(frame)) => self.unread.extend(frame.into_data().unwrap_or_default()),
                Some(Err(error)) => return WatchItem::Broken(format!("{error:?}")),
                None => return WatchItem::CleanEnd,
            }
        }
    }

    /// Changes a Service, and asserts that the event arrives on this watch.
    pub async fn hears(&mut self, rig: &Rig) {
        let object = rig.cluster.put(&format!("{SERVICES}/web"), json!({"kind": "Service"}));
        let delivery = async {
            loop {
                match self.next().await {
                    WatchItem::Event(event) if event["object"] == object => return,
                    WatchItem::Event(_) => {}
                    ending => panic!("the watch ended: {ending:?}"),
                }
            }
        };
        soon("an event", delivery).await;
    }

    /// Asserts an ending after which client-go resumes with no relist, and returns the watch's age.
    pub async fn ends_cleanly(&mut self) -> Duration {
        let ending = async {
            loop {
                match self.next().await {
                    WatchItem::Event(event) => assert_ne!(event["type"], "ERROR"),
                    WatchItem::CleanEnd => break,
                    WatchItem::Broken(error) => panic!("the watch broke: {error}"),
                }
            }
        };
        soon("the watch to end", ending).await;
        let age = self.opened.elapsed();
        assert!(age > ms(1000), "client-go relists after a watch of {age:?}");
        age
    }

    pub async fn stays_open_for(&mut self, time: Duration) {
        let ending = async {
            loop {
                if let ending @ (WatchItem::CleanEnd | WatchItem::Broken(_)) = self.next().await {
                    return ending;
                }
            }
        };
        assert_eq!(tokio::time::timeout(time, ending).await.ok(), None);
    }
}
