//! Plays a run again with the same luck for both clients: the direct one is on the proxied one's server whenever a
//! fault strikes, and a fault that fell between their two answers strikes before both.
//!
//! The direct client has a floating address, a link and random numbers of its own, so moving it changes nothing for the other.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::client::DirectClient;
use super::clock::{ms, secs};
use super::fault::SimFault;
use super::invariants::comparison::Shortfall;
use super::invariants::margin::Subject;
use super::net::NodeKind;
use super::scenario::{SameServer, Scenario};
use super::world::World;

/// Enough for a new connection and a new watch on the farthest server.
const SETTLE: Duration = secs(5);

/// The scenario in which the direct client has the same luck in what was lost, if that can be a matter of luck.
pub fn with_same_luck(scenario: &Scenario, shortfall: &Shortfall) -> Vec<Scenario> {
    let Some((subject, began)) = shortfall.item else { return Vec::new() };
    let same = if subject == Subject::Event { SameServer::AsWatch } else { SameServer::AsRequests };
    let same_server = Scenario { same_server: Some(same), ..scenario.clone() };
    let same_moment = shortfall.near_ties.iter().map(|&at| {
        let mut earlier = same_server.clone();
        for strike in earlier.faults.iter_mut().filter(|strike| strike.at == at) {
            strike.lasts += at - began + ms(1);
            strike.at = began - ms(1);
        }
        earlier
    });
    std::iter::once(same_server.clone()).chain(same_moment).collect()
}

pub async fn follow(world: Arc<World>, direct: Arc<DirectClient>, same: SameServer) {
    let mut moved = Duration::ZERO;
    loop {
        sleep(ms(100)).await;
        let floating = world.net.fabric().floating[NodeKind::Proxied as usize];
        let now = world.clock.now();
        let history = world.history.lock();
        let server = match same {
            SameServer::AsWatch => history.in_use,
            SameServer::AsRequests => history.active.unwrap_or(floating),
        };
        // The move must cost it nothing, so it is made only on a sound link, to a sound server.
        let is_on_link = |fault| matches!(fault, SimFault::Blink | SimFault::Loss(_) | SimFault::Narrow(_));
        let is_calm = world.with(|state| state.servers[server].is_sound())
            && !history.injected.iter().any(|strike| is_on_link(strike.fault) && now < strike.at + strike.lasts);
        let is_current = history.direct.events.len() + 1 >= history.events.len();
        // After a GOAWAY, its watch may have stayed behind.
        let is_apart = |current| current != server || (same == SameServer::AsWatch && history.direct_watch != server);
        if is_calm {
            world.net.fabric().floating[NodeKind::Direct as usize] = server;
        }
        if is_calm && is_current && now >= moved + SETTLE && direct.server().is_some_and(is_apart) {
            moved = now;
            world.clock.trace(format_args!("Direct follows to server {server}"));
            direct.reconnect();
        }
    }
}
