"""A profile in Chrome's trace event format, which Perfetto and chrome://tracing open."""

import json
from dataclasses import asdict
from itertools import accumulate

from tilewright.tools.profiling.profile import Profile


def chrome_trace(profile: Profile, title: str) -> str:
    """One typical run: the calls end to end, each at its median time, and the live arena bytes."""
    changes = [0] * (len(profile.calls) + 1)
    for tenant in profile.arena:
        changes[tenant.first] += tenant.size
        changes[tenant.last + 1] -= tenant.size
    where = {"pid": 1, "tid": 1}
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", **where, "args": {"name": title}}
    ]
    start = 0  # In whole nanoseconds, so that rounding makes no call overlap the next.
    for call, live in zip(profile.calls, accumulate(changes)):
        length, at = round((call.seconds or 0) * 1e9), {**where, "ts": start / 1e3}
        events.append(
            {"ph": "X", "name": call.name, **at, "dur": length / 1e3, "args": asdict(call)}
        )
        events.append({"ph": "C", "name": "arena", **at, "args": {"live bytes": live}})
        start += length
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})
