"""Finds a model's files, on disk or on the Hugging Face Hub."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tilewright.errors import Error
from tilewright.extras import import_extra
from tilewright.llm.config import GENAI_CONFIG, Config
from tilewright.runtime.files.paths import as_path

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.-]*)*)/?")
_SMALL_FILES = (
    *(GENAI_CONFIG, "config.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json"),
)
# The ways to store a decoder, best first. Each names the graph that starts a cache, if that needs
# one of its own, and the graph that continues it.
_DECODERS = (
    ("decoder_model", "decoder_with_past_model"),
    ("decoder_model_merged",),
    ("model",),
    ("decoder_model",),
)
_HOW_TO_EXPORT = (
    "export it with `optimum-cli export onnx --model NAME FOLDER` or "
    "`python -m onnxruntime_genai.models.builder -m NAME -o FOLDER -p int4 -e cpu`"
)


class Graphs(NamedTuple):
    """The ONNX files of a model, relative to its folder."""

    decoder: str
    first: str | None = None
    encoder: str | None = None


def choose_graphs(names: Collection[str], config: Config, variant: str, place: object) -> Graphs:
    """`names` are the paths of a folder's files. `place` names the folder in an error."""
    own, _ = config.find("filename")
    if isinstance(own, str) and own in names and not variant:
        return Graphs(own)
    for inner in ("", "onnx/"):
        form = f"{inner}{{}}_{variant}.onnx" if variant else f"{inner}{{}}.onnx"
        for stems in _DECODERS:
            *first, decoder = files = [form.replace("{}", x, 1) for x in stems]
            if all(x in names for x in files):
                encoder = form.replace("{}", "encoder_model", 1)
                return Graphs(
                    decoder, next(iter(first), None), encoder * (encoder in names) or None
                )
    found = sorted(x for x in names if x.endswith(".onnx"))
    if len(found) == 1 and found[0].count("/") <= 1 and not variant:
        return Graphs(found[0])
    if not found:
        raise Error(f"{place} has no ONNX model; {_HOW_TO_EXPORT}")
    raise Error(
        f"{place} has no model{f'_{variant}' * bool(variant)}.onnx or decoder of that variant, "
        f"only {', '.join(found)}; add the subfolder to the name, or give a variant, such as 'q4' "
        "for model_q4.onnx"
    )


def _on_disk(folder: Path, variant: str) -> tuple[Path, Config, Graphs]:
    paths = (path for pattern in ("*.onnx", "*/*.onnx") for path in folder.glob(pattern))
    names = [path.relative_to(folder).as_posix() for path in paths]
    config = Config(folder)
    return folder, config, choose_graphs(names, config, variant, folder)


def _download(hub: Any, repository: str, inner: PurePosixPath, variant: str) -> Path:
    """Fetches only the files that the model needs, of the many that a repository may have."""
    # With no network this fails at once, whereas `list_repo_files` tries again for 23 s.
    about = hub.model_info(repository, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    paths = (PurePosixPath(x.rfilename) for x in about.siblings)
    names = [str(x.relative_to(inner)) for x in paths if x.is_relative_to(inner)]

    def fetch(wanted: Collection[str]) -> Path:
        patterns = [str(inner / name) for name in wanted]
        return Path(hub.snapshot_download(repository, allow_patterns=patterns), inner)

    place = PurePosixPath(repository, inner)
    if not any(name.endswith(".onnx") for name in names):
        raise Error(f"{place} has no ONNX model; {_HOW_TO_EXPORT}")
    graphs = choose_graphs(names, Config(fetch(_SMALL_FILES)), variant, place)
    # External data is named after its graph: model.onnx.data, model.onnx_data, model.onnx_data_1.
    return fetch([x for x in names if x.startswith(tuple(filter(None, graphs)))])


def _from_hub(name: str, repository: str, inner: PurePosixPath, variant: str) -> Path:
    need = f"{name} is no folder here, and downloading it needs huggingface_hub"
    hub = import_extra("huggingface_hub", "llm", need)
    try:
        return _download(hub, repository, inner, variant)
    except Error:
        raise
    except Exception as error:  # Its HTTP client's errors have no common base with its own.
        reason = str(error).strip().partition("\n")[0]
    # With no network, an earlier download still serves.
    for small in _SMALL_FILES:
        if isinstance(found := hub.try_to_load_from_cache(repository, str(inner / small)), str):
            with suppress(Error):
                return _on_disk(Path(found).parent, variant)[0]
    raise Error(f"{name} is no folder here, and cannot be downloaded from Hugging Face: {reason}")


def open_folder(name: str | os.PathLike[str], variant: str) -> tuple[Path, Config, Graphs]:
    if os.path.isdir(folder := as_path(name)):
        return _on_disk(folder, variant)
    if os.path.exists(folder):
        raise Error(f"{folder} is a file; pass the folder that has the model and its config")
    # A name that begins with a folder is a mistyped path, which the Hub should not be told.
    may_be_name = isinstance(name, str) and not os.path.exists(name.partition("/")[0])
    if may_be_name and (parts := _HUB_NAME.fullmatch(str(name))):
        inner = PurePosixPath(parts[2].lstrip("/"))
        return _on_disk(_from_hub(parts[0], parts[1], inner, variant), variant)
    raise Error(
        f"there is no folder {folder}; pass a folder, or a Hugging Face name as OWNER/MODEL"
    )
