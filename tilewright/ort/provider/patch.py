"""Makes ONNX Runtime's Python sessions use the provider without being asked to.

`startup/sitecustomize.py` runs this in environments without Tilewright, so it imports none of it.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Mapping
from typing import Any

NAME = "TilewrightExecutionProvider"
_OLDEST = (1, 25)  # The first whose Python sessions accept a plug-in's name in `providers`.
_CPU = "CPUExecutionProvider"
# A session that asks for no other provider than these would have run on the CPU.
_ON_THE_CPU = {_CPU, "AzureExecutionProvider", "DnnlExecutionProvider", "XnnpackExecutionProvider"}
_REGISTERING = threading.Lock()


def check_version(onnxruntime: Any) -> None:
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _OLDEST:
        raise ImportError(
            f"Tilewright's provider needs ONNX Runtime {'.'.join(map(str, _OLDEST))} or later, not "
            f"{onnxruntime.__version__}; run `pip install --upgrade onnxruntime`"
        )


def register(onnxruntime: Any, library: str) -> None:
    with _REGISTERING:
        if all(device.ep_name != NAME for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library("Tilewright", library)


def _name(provider: Any) -> str:
    return provider if isinstance(provider, str) else provider[0]


def _is_ours(onnxruntime: Any, settings: Any, providers: Any) -> bool:
    """False for a session that has a faster device or ours already, or that we would break."""
    if settings is not None and (
        settings.optimized_model_filepath or (not providers and settings.has_providers())
    ):
        return False
    # Nothing is left for a provider after the CPU. `get_available_providers` lists ours there.
    before_cpu = set(itertools.takewhile(lambda name: name != _CPU, map(_name, providers)))
    available = set(onnxruntime.get_available_providers()) - {NAME}
    return NAME not in before_cpu and set(map(_name, providers)) & available <= _ON_THE_CPU


def put_first(onnxruntime: Any, library: str, options: Mapping[str, object]) -> None:
    """A second call replaces the options of the first."""
    check_version(onnxruntime)
    session = onnxruntime.InferenceSession
    original = getattr(session.__init__, "without_tilewright", session.__init__)
    # The program has not asked for the provider, so it expects no machine code in a model.
    ours = {"run_compiled_models": 0, **options}

    @functools.wraps(original)
    def with_provider(
        self: object,
        path_or_bytes: object,
        sess_options: object = None,
        providers: Any = None,
        provider_options: Any = None,
        **others: object,
    ) -> None:
        # No sooner, since the program may register it too, and a second time is an error.
        register(onnxruntime, library)
        if not isinstance(providers, str) and _is_ours(onnxruntime, sess_options, providers or ()):
            if providers and provider_options is not None:
                # A list of the wrong length stays wrong, for ONNX Runtime to report.
                late = [n for n, provider in enumerate(providers) if _name(provider) == NAME]
                provider_options = [x for n, x in enumerate(provider_options) if n not in late]
                first, provider_options = NAME, [ours, *provider_options]
            else:
                first, provider_options = (NAME, ours), None
            providers = [first, *(x for x in providers or [_CPU] if _name(x) != NAME)]
        original(self, path_or_bytes, sess_options, providers, provider_options, **others)

    vars(with_provider)["without_tilewright"] = original
    session.__init__ = with_provider
