//! One request at a server: reads it, enters it in the history, and sends the answer.

use std::future::poll_fn;
use std::sync::Arc;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{Request, Response, StatusCode, header};

use super::api::{self, ApiAnswer, ApiRequest, Peer};
use super::process::Process;
use crate::simulation::history::{Arrival, OwnRequest, REQUEST_ID};
use crate::simulation::net::address;

pub async fn exchange(
    process: Arc<Process>,
    peer: Peer,
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) -> Option<()> {
    let Process { world, server, .. } = &*process;
    let (head, mut stream) = request.into_parts();
    let is_stopping = process.stopping.is_cancelled();
    let mut body = Vec::new();
    while let Some(data) = stream.data().await {
        let data = data.ok()?;
        stream.flow_control().release_capacity(data.len()).ok()?;
        body.extend_from_slice(&data);
    }

    let id: Option<usize> = head.headers.get(REQUEST_ID).map(|id| id.to_str().unwrap().parse().unwrap());
    // The read that follows up an overdue write carries that write's headers, and is still the proxy's own.
    let id = id.filter(|id| world.history.lock().requests[*id].method == head.method);
    if id.is_none() {
        world.clock.trace(format_args!(
            "    {} gets the proxy's own {} on #{}",
            address(*server),
            head.uri.path_and_query()?,
            peer.connection
        ));
        world.history.lock().own_requests.push(OwnRequest { at: world.clock.now(), method: head.method.clone() });
    }
    let entry = id.map(|id| {
        world.clock.trace(format_args!("    {} gets request {id} on #{}", address(*server), peer.connection));
        let request = &mut world.history.lock().requests[id];
        request.arrivals.push(Arrival {
            at: world.clock.now(),
            dialled: peer.dialled,
            connection: peer.connection,
            has_certificate: peer.has_certificate,
            has_token: head.headers.contains_key(header::AUTHORIZATION),
            is_intact: request.body == body,
            // A 403 comes before any handler too.
            reached_handler: !is_stopping && peer.has_certificate,
            answer: None,
        });
        (id, request.arrivals.len() - 1)
    });

    let request = ApiRequest { world, server: *server, peer, head: &head, body: &body, is_stopping };
    let answer = tokio::select! {
        biased;
        answer = api::answer(request) => answer,
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return None,
    };
    let (status, body) = match &answer {
        ApiAnswer::Whole(status, body) => (*status, body.clone()),
        ApiAnswer::Watch(_) => (StatusCode::OK, Bytes::new()),
    };
    if let Some((id, arrival)) = entry {
        world.history.lock().requests[id].arrivals[arrival].answer = Some((status, body.clone()));
    }
    let mut response =
        Response::builder().status(status).header(header::DATE, httpdate::fmt_http_date(world.clock.wall().into()));
    if [StatusCode::SERVICE_UNAVAILABLE, StatusCode::TOO_MANY_REQUESTS].contains(&status) {
        response = response.header(header::RETRY_AFTER, "1");
    }
    let mut stream = respond.send_response(response.body(()).unwrap(), false).ok()?;
    match answer {
        ApiAnswer::Whole(..) => stream.send_data(body, true).ok(),
        ApiAnswer::Watch(watch) => watch.stream(world, *server, stream).await,
    }
}
