//! Looks in the journal for proof that the client works through the proxy.

use std::io::{Read, Seek, SeekFrom};

use anyhow::{Result, anyhow, ensure};
use jiff::Timestamp;

use crate::node::client::Client;
use crate::node::setup::Setup;
use crate::telemetry::journal;
use crate::telemetry::record::{Event, Record};

pub fn lease_request_passed(setup: &Setup, since: Timestamp) -> Result<()> {
    let mut tail = Vec::new();
    ensure!(!setup.state_dir.join("journal").is_symlink(), "its journal is a link: remove that");
    if let Some(newest) = journal::files(&setup.state_dir, journal::Series::Client)?.last() {
        let mut file = journal::open_for_reading(newest)?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(1 << 16)))?;
        file.take(1 << 17).read_to_end(&mut tail)?;
    }
    let mut problem = format!("the {} sent it no lease request", setup.client);
    let records = tail.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice::<Record>(line).ok());
    for record in records.filter(|record| record.time >= since) {
        let Event::Lease(request) = record.event else { continue };
        // A controller that is not the leader only ever reads its Lease.
        if request.is_renewal() || (setup.client != Client::Kubelet && request.status == Some(200)) {
            return Ok(());
        }
        let answer = request.error.or(request.status.map(|status| format!("status {status}")));
        problem = format!("the last {} got {}", request.method, answer.as_deref().unwrap_or("no answer"));
    }
    Err(anyhow!(problem))
}
