"""Reads a page without a browser, and makes runs that would take too long to train."""

import html
import json
import re
import shutil
import sys

import numpy as np

import orchestrator
from orchestrator.runs.folder import owner_key
from orchestrator.runs.records import Pace
from orchestrator.runs.segments import SegmentWriter
from orchestrator.store import open_store


class Page:
    def __init__(self, file):
        self.markup = file.read_text().partition("<body>")[2].partition("<script>")[0]
        self.text = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", self.markup)).split())
        charts = re.findall(r'<h2>(?:<span>)?([^<]*)(?:(?!<h2>).)*?data-figure="([^"]*)"', self.markup)
        self.charts = {
            html.unescape(title): json.loads(html.unescape(each))["data"] for title, each in charts
        }

    def marked_steps(self, title, what):
        return [
            step for trace in self.charts[title] if trace.get("hovertemplate") == what for step in trace["x"]
        ]


def page_of(runs, folder, **arguments):
    orchestrator.report(runs, folder / "page.html", **arguments)
    return Page(folder / "page.html")


def lengthen(run, copy, steps, losses=()):
    """A copy of an unbroken run, with made-up steps in place of its own. `losses` sets some by their step."""
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("metrics", "pace"))
    metrics, paces = (SegmentWriter(open_store(copy), owner_key(1, name)) for name in ("metrics", "pace"))
    losses = dict(losses)
    for step, noise in enumerate(np.random.default_rng(0).random(steps).tolist(), 1):
        loss = losses.get(step, 1 + 3 * step**-0.2 + noise / 10)
        row = {"step": step, "loss": loss, "lr": 1e-3 * (1 - step / steps), "grad_norm": 1 + noise}
        metrics.add(json.dumps(row | {"epoch": 0, "samples": 64, "weight": 64.0}))
        if step % 1000 == 0:
            metrics.add(json.dumps({"step": step, "eval/loss": 1.1 + 3 * step**-0.2}))
        if step % 10 == 0:
            paces.add(
                Pace(step=step, steps=10, seconds=1 + noise / 5, samples=640, tokens=None).model_dump_json()
            )
    metrics.flush()
    paces.flush()
    return copy


if __name__ == "__main__":
    lengthen(sys.argv[1], sys.argv[2], int(sys.argv[3]), {int(sys.argv[3]) // 3: 9.0})
