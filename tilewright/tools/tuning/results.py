"""What workers report to the search, and what the search reports to its caller."""

from dataclasses import dataclass, field
from statistics import median

from tilewright.compiler.tuning_log import Config


@dataclass(frozen=True)
class Move:
    """A candidate that differs from its parent in one choice, such as 8 rows in place of 6."""

    config: Config
    """The cost model makes any choices that this leaves out."""
    change: str
    """The kind of move, such as "tiles rows up". It has the same name in every kernel."""
    estimate: float
    """The cost model's estimate of the candidate's time divided by its parent's."""


@dataclass(frozen=True)
class Trial:
    config: Config
    ratios: tuple[float, ...] = ()
    """The candidate's time divided by the default's, in each round. A simulated GPU gives none."""
    seconds: float | None = None
    moves: tuple[Move, ...] = ()
    failure: str = ""

    @property
    def ratio(self) -> float | None:
        return median(self.ratios) if self.ratios else None


@dataclass(frozen=True)
class Profile:
    seconds: dict[str, float]
    """What a run spends in each kernel that has a choice, over all of its calls."""
    total: float
    footprint: int
    """The bytes that a run touches, which all pass through the cache between uses of a weight."""
    simulated: bool = False


@dataclass(frozen=True)
class Race:
    """The whole model's times without and with the winners, in alternating rounds."""

    baseline: tuple[float, ...] = ()
    tuned: tuple[float, ...] = ()
    kernels: dict[str, float] = field(default_factory=dict[str, float])
    """Each kernel's new time divided by its old time, measured inside the model."""
    failure: str = ""

    @property
    def ratio(self) -> float:
        return median(b / a for a, b in zip(self.baseline, self.tuned))


@dataclass(frozen=True)
class KernelResult:
    name: str
    key: str
    calls: int
    share: float
    """The kernel's fraction of the untuned model's time."""
    trials: int
    ratio: float | None
    """The kept schedule's time divided by the default's, or `None` if the default stays."""
    choices: Config | None
    default: Config


@dataclass(frozen=True)
class TuningResult:
    kernels: tuple[KernelResult, ...]
    """The kernels that can be tuned, the slowest first."""
    failures: int
    baseline_seconds: float | None
    tuned_seconds: float | None
    """The whole model's times. Both are `None` if nothing was kept."""
    simulated: bool = False

    @property
    def trials(self) -> int:
        return sum(kernel.trials for kernel in self.kernels)

    def __str__(self) -> str:
        kept = sum(kernel.choices is not None for kernel in self.kernels)
        text = f"{self.trials} trials, {self.failures} failed; "
        if self.simulated:
            return text + "the GPU is simulated, so they were checked but not timed"
        if not self.kernels:
            return "no kernel of this model has a choice to tune"
        if self.baseline_seconds is None or self.tuned_seconds is None:
            return text + "nothing beat the default schedules"
        return text + (
            f"{kept} of {len(self.kernels)} kernels are faster, and the model takes "
            f"{self.tuned_seconds * 1e3:.3f} ms in place of {self.baseline_seconds * 1e3:.3f}"
        )
