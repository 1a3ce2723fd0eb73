"""Running modules on another machine. `tilewright.rpc` has the public names.

    session, proxies ─ connection ═ gRPC ═ server ─ process ═ socket ═ worker ─ service

`wire` is what the two ends say to each other. The server between them only passes it on.
"""
