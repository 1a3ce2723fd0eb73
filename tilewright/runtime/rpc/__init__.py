"""Running modules on another machine. `tilewright.rpc` has the public names.

    session, proxies ─ client ─ connection ═ gRPC ═ listener ─ process ═ socket ═ worker ─ service

`wire` is what the two ends say to each other. The listener between them only passes it on.
"""
