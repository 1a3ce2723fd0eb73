"""A profile as one HTML file that loads nothing else."""

import base64
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from importlib.resources import files
from string import Template

from tilewright.tools.profiling.profile import Profile


def html_page(
    profile: Profile, title: str, target: str, listings: Mapping[str, Mapping[str, str]]
) -> str:
    """All that comes from the model is in one block of JSON, which the script shows as text."""
    page, style, script = (
        (files("tilewright.tools.profiling") / f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    data = {"title": title, "target": target, "listings": listings, **asdict(profile)}
    return Template(page).substitute(
        style=style,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data).replace("<", "\\u003c"),  # So that no name can end the block.
    )
