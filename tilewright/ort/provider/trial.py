"""Finds out what the provider takes of a model, by making a real session."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from tilewright.errors import Error
from tilewright.ort.provider import patch
from tilewright.ort.provider.installing import import_onnxruntime
from tilewright.ort.provider.library import provider_library
from tilewright.ort.provider.plan import Plan
from tilewright.runtime.files import plain

_FATAL = 4  # The level at which ONNX Runtime does not also log the errors that it raises.


def try_model(model: Path, options: Mapping[str, str], custom_ops: Iterable[Path]) -> Plan:
    """The plans of the graph and its subgraphs, as one."""
    onnxruntime = import_onnxruntime()
    patch.register(onnxruntime, str(provider_library()))
    with tempfile.NamedTemporaryFile() as report:
        provider = (patch.NAME, {**options, "report": report.name, "run_compiled_models": "0"})
        try:
            settings = onnxruntime.SessionOptions()
            settings.log_severity_level = _FATAL
            for library in custom_ops:
                settings.register_custom_ops_library(str(library.absolute()))
            onnxruntime.InferenceSession(model, settings, [provider], enable_fallback=0)
        except Exception as error:  # Its errors have no base class of their own.
            raise Error(f"ONNX Runtime cannot load {model}: {error}") from None
        return _outcome(plain.loads(Plan, line) for line in report)


def _outcome(plans: Iterable[Plan]) -> Plan:
    """ONNX Runtime may ask in several rounds, as it replaces calls of functions by their nodes.

    A round has the bodies and then the model. What a round claims may be ignored, in which case
    the next round finds nothing taken.
    """
    outcome = Plan((), ())
    this_round: list[Plan] = []
    for plan in plans:
        this_round.append(plan)
        if not plan.is_body:
            earlier = outcome.claims if any(x.adds_to_earlier for x in this_round) else ()
            outcome = Plan(
                (*earlier, *(claim for x in this_round for claim in x.claims)),
                tuple(left for x in this_round for left in x.left),
            )
            this_round = []
    return outcome
