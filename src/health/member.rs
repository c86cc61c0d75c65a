//! Why an address is a backend at all, and when it stops being one.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Member {
    /// The kubeconfig's server resolves to it.
    pub entry: bool,
    /// A `--backend` resolves to it.
    pub configured: bool,
    /// Each `HOST:PORT` that resolves to it.
    pub names: Vec<String>,
    /// The cluster has listed it at some time, so it is one server and no floating address.
    pub discovered: bool,
    /// It has left the list, or the name, that it came from.
    pub departed: bool,
    /// It was read from disk.
    pub remembered: bool,
    /// When its certificate last verified.
    pub verified: Option<Timestamp>,
}

impl Member {
    /// Whether two connections to it may reach two servers.
    pub fn hides_others(&self) -> bool {
        self.entry && !self.configured && !self.discovered
    }

    /// An operator named it, so it is never forgotten.
    pub fn is_named(&self) -> bool {
        self.entry || self.configured
    }

    pub fn sources(&self) -> Vec<String> {
        let all = [
            (self.entry, "kubeconfig"),
            (self.configured, "configured"),
            (self.discovered && !self.departed, "discovered"),
            (self.remembered || (self.departed && !self.is_named()), "remembered"),
        ];
        all.into_iter().filter(|(holds, _)| *holds).map(|(_, name)| name.to_owned()).collect()
    }
}

/// A name that an operator gave, and what it resolves to.
#[derive(Clone, Debug)]
pub struct ResolvedName {
    pub name: String,
    pub entry: bool,
    /// `None` when the lookup failed, which erases nothing.
    pub addresses: Option<Vec<SocketAddr>>,
}

pub type Members = BTreeMap<SocketAddr, Member>;

pub fn apply_names(members: &mut Members, named: &[ResolvedName]) {
    for address in named.iter().flat_map(|name| name.addresses.iter().flatten()) {
        members.entry(*address).or_default();
    }
    for (address, member) in members {
        let leads_here = |name: &&ResolvedName| match &name.addresses {
            Some(addresses) => addresses.contains(address),
            None => member.names.contains(&name.name),
        };
        let mine: Vec<_> = named.iter().filter(leads_here).collect();
        member.entry = mine.iter().any(|name| name.entry);
        member.configured = mine.iter().any(|name| !name.entry);
        member.names = mine.iter().map(|name| name.name.clone()).collect();
        member.names.dedup();
        if !member.discovered {
            member.departed = mine.is_empty();
        }
    }
}

/// An empty list says that the servers have not written it lately, not that they are gone.
pub fn apply_list(members: &mut Members, listed: &[SocketAddr]) {
    if listed.is_empty() {
        return;
    }
    for address in listed {
        members.entry(*address).or_default().discovered = true;
    }
    for (address, member) in members.iter_mut().filter(|(_, member)| member.discovered) {
        member.departed = !listed.contains(address);
    }
}

/// Drops the departed that never verified, those not verified for `max_age`, and the oldest past `max_departed`.
pub fn forget(members: &mut Members, now: Timestamp, max_age: Duration, max_departed: usize) {
    // Until a current member has verified, the departed may be all that there is, and the clock may be wrong.
    let fresh = |seen: Timestamp| now.duration_since(seen).unsigned_abs() < max_age;
    let anchored = members.values().any(|member| !member.departed && member.verified.is_some_and(fresh));
    let gone = members.iter().filter(|(_, member)| member.departed && !member.is_named());
    let mut gone: Vec<_> = gone.map(|(address, member)| (member.verified, *address)).collect();
    gone.sort_unstable_by(|a, b| b.cmp(a));
    for (place, (verified, address)) in gone.into_iter().enumerate() {
        if place >= max_departed || verified.is_none_or(|seen| anchored && !fresh(seen)) {
            members.remove(&address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WEEK: Duration = Duration::from_secs(7 * 86_400);

    fn at(n: u8) -> SocketAddr {
        ([192, 0, 2, n], 6443).into()
    }

    fn day(n: i64) -> Timestamp {
        Timestamp::from_second(n * 86_400).unwrap()
    }

    fn verified(addresses: &[SocketAddr]) -> Members {
        let mut members = Members::new();
        apply_list(&mut members, addresses);
        for member in members.values_mut() {
            member.verified = Some(day(0));
        }
        members
    }

    #[test]
    fn an_empty_list_changes_nothing_and_a_shrunken_one_erases_nothing() {
        let mut members = verified(&[at(1), at(2)]);
        apply_list(&mut members, &[]);
        assert_eq!(members, verified(&[at(1), at(2)]));
        apply_list(&mut members, &[at(2)]);
        forget(&mut members, day(1), WEEK, 16);
        assert!(members[&at(1)].departed && !members[&at(2)].departed);
    }

    #[test]
    fn a_stream_of_unverified_addresses_evicts_no_verified_one() {
        let mut members = verified(&[at(1), at(2)]);
        for n in 3..200 {
            apply_list(&mut members, &[at(n)]);
            forget(&mut members, day(30), WEEK, 2);
            assert_eq!(members.keys().copied().collect::<Vec<_>>(), [at(1), at(2), at(n)]);
        }
    }

    #[test]
    fn the_departed_age_out_once_a_current_server_works_and_the_oldest_go_first() {
        let mut members = verified(&[at(1), at(2), at(3), at(4)]);
        apply_list(&mut members, &[at(4)]);
        for (n, seen) in [(2, 5), (3, 6), (4, 8)] {
            members.get_mut(&at(n)).unwrap().verified = Some(day(seen));
        }
        forget(&mut members, day(8), WEEK, 16);
        assert_eq!(members.keys().copied().collect::<Vec<_>>(), [at(2), at(3), at(4)]);
        forget(&mut members, day(8), WEEK, 1);
        assert_eq!(members.keys().copied().collect::<Vec<_>>(), [at(3), at(4)]);
    }

    #[test]
    fn a_failed_lookup_keeps_the_last_addresses_and_a_new_answer_departs_them() {
        let entry = |addresses| [ResolvedName { name: "api:6443".into(), entry: true, addresses }];
        let mut members = Members::new();
        apply_names(&mut members, &entry(Some(vec![at(1)])));
        apply_names(&mut members, &entry(None));
        assert!(members[&at(1)].hides_others() && !members[&at(1)].departed);
        apply_names(&mut members, &entry(Some(vec![at(2)])));
        assert!(members[&at(1)].departed && members[&at(2)].entry);
    }
}
