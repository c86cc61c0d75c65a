//! Each invariant fails on a history that has been made to break its promise.

use http::Method;

use super::kept;
use crate::simulation::clock::secs;
use crate::simulation::history::{Caller, Ledger, Miss, Request};
use crate::simulation::invariants::judge;
use crate::simulation::plan::{Load, Pace, Plan};

#[test]
fn each_broken_promise_is_found() {
    let pace = Pace { event: secs(1), writes: Some(Load { every: secs(20), bytes: 100 }), ..Pace::KUBELET };
    let plan = Plan { stranger: true, ..Plan::calm(0, pace, secs(35)) };
    let sound = kept(&plan);
    let finds = |promise: &str, damage: fn(&mut Ledger)| {
        let mut ledger = sound.clone();
        damage(&mut ledger);
        let found = judge(&plan, &ledger);
        assert!(!found.is_empty() && found.iter().all(|line| line.starts_with(promise)), "{promise}: {found:?}");
    };
    finds("worse than direct", |ledger| ledger.proxied.renewals[2].done += secs(1));
    finds("worse than direct", |ledger| ledger.proxied.events.truncate(30));
    finds("worse than direct", |ledger| ledger.proxied.ended_watches.push(secs(20)));
    finds("worse than direct", |ledger| {
        ledger.proxied.jobs.values_mut().for_each(|job| job.result = Err(Miss::Broke("502".into())));
    });
    finds("an invented answer", |ledger| first(ledger, Caller::Proxied, Method::PUT).arrivals[0].answer = None);
    finds("a repeated write", |ledger| first(ledger, Caller::Proxied, Method::PATCH).arrivals.extend_from_within(..));
    finds("a lent identity", |ledger| first(ledger, Caller::Stranger, Method::PUT).arrivals[0].has_certificate = true);
    finds("a trapped node", |ledger| ledger.connections.push((secs(35), 100)));
    finds("off the record", |ledger| first(ledger, Caller::Proxied, Method::PUT).attempt_log = Some(Vec::new()));
}

fn first(ledger: &mut Ledger, caller: Caller, method: Method) -> &mut Request {
    ledger.requests.iter_mut().find(|request| request.caller == caller && request.method == method).unwrap()
}
