"""Which bytes of the arenas hold a live tensor during each call of a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.runtime.execution.timeline import TimedCall


@dataclass
class Tenant:
    """An intermediate tensor's place in the arena, and the calls during which it is live."""

    offset: int
    """In bytes, as if all the arenas were laid end to end."""
    size: int
    first: int
    """The call that writes it."""
    last: int
    """The last call that uses it."""


def tenants(calls: Sequence[TimedCall]) -> list[Tenant]:
    used = [[x for x in call.arguments if x.space == "arena" and x.size] for call in calls]
    ends: dict[str, int] = {}
    for argument in (x for arguments in used for x in arguments):
        ends[argument.base] = max(ends.get(argument.base, 0), argument.offset + argument.size)
    starts, total = dict[str, int](), 0
    for base, end in ends.items():
        starts[base], total = total, total + end

    found: list[Tenant] = []
    present: list[Tenant] = []
    for position, arguments in enumerate(used):
        for argument in sorted(arguments, key=lambda x: x.role != "read"):
            start = starts[argument.base] + argument.offset
            end = start + argument.size
            overlapping = [x for x in present if x.offset < end and start < x.offset + x.size]
            if argument.role == "read" and overlapping:
                for tenant in overlapping:
                    tenant.last = position
            else:
                found.append(Tenant(start, argument.size, position, position))
                present = [*(x for x in present if x not in overlapping), found[-1]]
    return found


def arena_bytes(found: Sequence[Tenant]) -> int:
    return max((tenant.offset + tenant.size for tenant in found), default=0)
