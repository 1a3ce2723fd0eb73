"""What the provider does with one graph. It is stored in the compile cache, as JSON."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Claim:
    nodes: tuple[int, ...]
    """Positions in the graph."""
    operators: tuple[str, ...]
    """One for each node."""
    library: str
    """The path of its compiled code."""
    may_misfit: bool
    """Whether that code relies on more than ONNX Runtime checks, so a run may need a variant."""


@dataclass(frozen=True)
class Left:
    """Nodes that stay with ONNX Runtime for one reason."""

    nodes: tuple[str, ...]
    reason: str
    failed: bool
    """Whether they were tried, and did not compile."""

    def __str__(self) -> str:
        more = f" and {len(self.nodes) - 1} more" if self.nodes[1:] else ""
        return f"{self.nodes[0]}{more}: {self.reason}"


@dataclass(frozen=True)
class Plan:
    claims: tuple[Claim, ...]
    left: tuple[Left, ...]
    is_body: bool = False
    """Whether the graph belongs to a node, such as an `If`."""
    adds_to_earlier: bool = False
    """Whether some of its nodes had been taken before."""
