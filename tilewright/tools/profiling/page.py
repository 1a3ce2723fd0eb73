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
    """The model's names go only into a JSON block, which the script shows as text, not as HTML."""
    page, style, script = (
        (files("tilewright.tools.profiling") / f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    data = {"title": title, "target": target, "listings": listings, **asdict(profile)}
    return Template(page).substitute(
        style=style,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data).replace("<", "\\u003c"),  # A name may hold "</script>".
    )
