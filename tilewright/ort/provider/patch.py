"""Makes ONNX Runtime's Python sessions use the provider without being asked to.

`startup/sitecustomize.py` runs this in environments without Tilewright, so it imports none of it.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

NAME = "TilewrightExecutionProvider"
_OLDEST = (1, 24)
_CPU = "CPUExecutionProvider"
# A session that asks for no other provider than these would have run on the CPU.
_ON_THE_CPU = {_CPU, "AzureExecutionProvider", "DnnlExecutionProvider", "XnnpackExecutionProvider"}


def check_version(onnxruntime: Any) -> None:
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _OLDEST:
        raise ImportError(
            f"Tilewright's provider needs ONNX Runtime {'.'.join(map(str, _OLDEST))} or later, not "
            f"{onnxruntime.__version__}; run `pip install --upgrade onnxruntime`"
        )


def register(onnxruntime: Any, library: str) -> None:
    if all(device.ep_name != NAME for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library("Tilewright", library)


def _is_ours(onnxruntime: Any, settings: Any, providers: Any) -> bool:
    """False for a session that has a faster device or ours already, or that saves its graph."""
    if settings is not None and (
        settings.optimized_model_filepath or (not providers and settings.has_providers())
    ):
        return False
    available = {*onnxruntime.get_available_providers(), NAME}
    names = {provider if isinstance(provider, str) else provider[0] for provider in providers}
    return names & available <= _ON_THE_CPU


def put_first(onnxruntime: Any, library: str, options: Mapping[str, object]) -> None:
    """A second call replaces the options of the first."""
    check_version(onnxruntime)
    register(onnxruntime, library)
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
        if not isinstance(providers, str) and _is_ours(onnxruntime, sess_options, providers or ()):
            if providers and provider_options is not None:
                providers, provider_options = [NAME, *providers], [ours, *provider_options]
            else:
                providers, provider_options = [(NAME, ours), *(providers or [_CPU])], None
        original(self, path_or_bytes, sess_options, providers, provider_options, **others)

    vars(with_provider)["without_tilewright"] = original
    session.__init__ = with_provider
