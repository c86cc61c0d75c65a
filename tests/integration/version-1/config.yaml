# The least time that a lease request waits before it is also sent to the next backend.
hedge_delay_min: 50ms

# How long a lease request with no `?timeout=` may take.
lease_deadline: 10s

# How long any other request with no `?timeout=` may wait for its response headers.
request_deadline: 1m

# No watch is ended younger than this: client-go relists after one that lasts under a second.
watch_min_age: 1s 500ms

# For TCP and TLS together. Long enough to outlast a blink of the node's own link.
connect_timeout: 10s

# Between HTTP/2 pings on a connection that is in use.
ping_interval: 1s

# Between pings on any other connection.
standby_ping_interval: 5s

# A connection this silent is closed even when no other works. It matches client-go.
silence_limit: 45s

# Between `/readyz` probes of a backend that is active, recovering or carrying watches.
probe_interval: 6s

# Between probes of the others. An API server closes a connection that is idle for 90 s.
standby_probe_interval: 45s

# A ping, probe or canary that takes longer is suspect, and other backends are asked for comparison.
check_patience: 1s

# A check that takes longer has failed. `/readyz` itself can take 4 s.
check_timeout: 5s

# How long a new or returning backend must stay good before it is preferred. Relapses double it, up to 8 times.
recovery_time: 20s

# Each node adds its own part of this to `recovery_time`, so that a fleet arrives gradually.
recovery_spread: 40s

# For this long after a server starts, watches open on an older one if that works: the new one's cache does not
# reach back to a quiet watch's last version until a bookmark has moved that on, and its 410 causes a relist.
watch_warmup: 3m

# Whether to check, after a renewal, that the backends carrying watches have seen it.
canary: true

# The least time between canaries.
canary_interval: 2s

# Whether to ask the cluster for its API servers and its drains.
discovery: true

# Between reads of the cluster's list of API servers, and between name lookups.
discovery_interval: 10s

# A departed backend that has not worked for this long is forgotten.
forget_after: 7days

# How many departed backends are remembered.
max_departed: 16

# The watches of a drained backend end at random moments within this time.
drain_spread: 3s

# No drain lasts longer unless it is renewed, so that a forgotten one ends.
drain_limit: 2h

# Between tries to read the cluster's drains while that is denied.
drain_retry_interval: 30s

# The journal's size on disk: two weeks of one node. An eighth of it is set aside for strangers.
journal_bytes: 67108864

# Between looks at the credentials and this file.
reload_interval: 2s

# A client that has renewed through the proxy, and then sends no lease request for this long, is reported.
bypass_after: 1m

# How long running requests may take to finish after SIGTERM.
shutdown_grace: 10s

# A serving process that is unresponsive for this long is replaced. Read at the start only.
hang_limit: 3s

# For a caller's TLS handshake.
handshake_timeout: 10s

# Connections that have not shown valid credentials. One more closes the oldest.
max_strangers: 512

# Memory for those connections' requests, at 32 KiB each plus its body. Past it they get 429.
stranger_bytes: 33554432

# A request's headers: the API server's own limit. A caller with no certificate gets an eighth.
max_header_bytes: 1048576

# A lease request's body: the API server's own limit.
max_lease_body_bytes: 3145728

# Other bodies up to this size are kept, so that a request that reached no handler can be sent again.
replay_bytes: 262144

# How much of a watch is buffered for a reader that has stopped.
watch_window_bytes: 131072

# The same for any other response. It bounds a list's speed to this much each round trip.
stream_window_bytes: 1048576
