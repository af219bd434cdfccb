"""The page: a template, its style and scripts, and the plan's content as JSON."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import os
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING

from sparcel.partition.report.content import content
from sparcel.partition.report.measured import read_timeline

if TYPE_CHECKING:
    from sparcel.partition.plan import Plan

_SCRIPTS = ("common.js", "summary.js", "details.js", "graph.js", "timeline.js")
# Devices' nodes are included while there is room for them. A notebook keeps every output, so it gets fewer.
_PAGE_NODES, _NOTEBOOK_NODES = 60_000, 10_000


def page(plan: Plan, timeline: str | os.PathLike[str] | None = None, room: int = _PAGE_NODES) -> str:
    measured, caveat = read_timeline(timeline, plan) if timeline else ({}, None)
    style, script = _asset("page.css"), "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    return Template(_asset("page.html")).substitute(
        # The browser runs these two and nothing else, and fetches nothing, whatever a name holds.
        policy=f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'",
        style=style,
        overview=html.escape(str(plan)),
        script=script,
        content=json.dumps(content(plan, measured, caveat, room), separators=(",", ":")).replace("<", r"\u003c"),
    )


def fragment(plan: Plan) -> str:
    """The page in a frame, which keeps it and a notebook out of each other's way."""
    return (
        '<iframe title="Sparcel plan" sandbox="allow-scripts" style="width: 100%; height: 760px; border: 0" '
        f'srcdoc="{html.escape(page(plan, room=_NOTEBOOK_NODES))}"></iframe>'
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
