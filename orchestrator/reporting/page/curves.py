"""The charts over steps: one for each metric, with a line for each run."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from orchestrator.reporting.page.markup import Html, plot_text, tag
from orchestrator.reporting.page.plots import AXIS, RED, Trace, plot, spaced
from orchestrator.reporting.page.series import Series
from orchestrator.reporting.page.story import Story

Stories = Sequence[Story]

_TITLES = {
    "loss": "Loss",
    "lr": "Learning rate",
    "samples": "Batch size",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
    "noise_scale": "Gradient noise scale",
}
_NOT_CHARTED = ("epoch", "weight", "eval/samples")
_NOT_NOISY = ("lr", "loss_scale")
_MOST_DOTS = 40


def main_curves(stories: Stories) -> Iterator[Html]:
    """Whether it learns, and then how it is driven."""
    evaluations = _evaluations(stories)
    yield tag("div.charts", (_metric(stories, name, height=270) for name in ("loss", *evaluations)))
    rates = [
        _chart("Samples a second", stories, _samples_per_s),
        _chart("Tokens a second", stories, _tokens_per_s),
    ]
    yield tag("div.charts", _metric(stories, "lr"), _metric(stories, "samples"), rates)


def other_curves(stories: Stories) -> Html:
    shown = {"loss", "lr", "samples", *_evaluations(stories)}
    return tag("div.charts", (_metric(stories, name) for name in _names(stories) if name not in shown))


def _names(stories: Stories) -> list[str]:
    names = dict.fromkeys(name for story in stories for name in story.metrics)
    return [name for name in names if name not in _NOT_CHARTED]


def _evaluations(stories: Stories) -> list[str]:
    """The first two, since many would push all else down the page."""
    return [name for name in _names(stories) if name.startswith("eval/")][:2]


def _samples_per_s(story: Story) -> Series:
    paces = [pace for pace in story.paces if pace.seconds]
    return Series.of((pace.step for pace in paces), (pace.samples / pace.seconds for pace in paces))


def _tokens_per_s(story: Story) -> Series:
    rates = {pace.step: pace.tokens / pace.seconds for pace in story.paces if pace.tokens and pace.seconds}
    return Series.of(rates, rates.values())


def _metric(stories: Stories, name: str, height: int = 170) -> Html | None:
    return _chart(_TITLES.get(name, name), stories, lambda story: story.metrics.get(name), name, height)


def _chart(
    title: str,
    stories: Stories,
    pick: Callable[[Story], Series | None],
    name: str | None = None,
    height: int = 170,
) -> Html | None:
    traces: list[Trace] = []
    for number, story in enumerate(stories):
        if series := pick(story):
            own = [*_lines(series.finite(), story.colour, name)]
            own += _marks(story, series, name)
            traces += [trace | {"name": plot_text(story.label), "legendgroup": str(number)} for trace in own]
    if not traces:
        return None
    last = max(int(story.metrics["loss"].steps[-1]) if "loss" in story.metrics else 1 for story in stories)
    from_zero = {"rangemode": "tozero"} if name in (None, "samples") else {}
    figure = plot(
        traces,
        height=height,
        hovermode="x unified",
        xaxis=AXIS | {"range": [0, last * 1.02], "hoverformat": ",d", "spikethickness": 1},
        yaxis=AXIS | from_zero | {"hoverformat": ".4~g", "exponentformat": "e" if name == "lr" else "SI"},
        yaxis2={"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
    )
    log = tag("button.log", "log", aria_pressed="false", title="Logarithmic scale")
    return tag("section.panel.curve", tag("h2", tag("span", title), log), figure)


def _lines(series: Series, colour: str, name: str | None) -> Iterator[Trace]:
    # An epoch's short last batch would make a mean of the sizes ripple.
    mean = None if name in _NOT_NOISY else series.smoothed(np.median if name == "samples" else np.mean)
    line = {"mode": "lines", "line": {"color": colour, "width": 2}, "hovertemplate": "%{y}"}
    if mean:
        yield _points(series.thinned()) | line | {"line": {"color": colour, "width": 1}, "opacity": 0.45}
        yield _points(mean) | line | {"hoverinfo": "skip", "hovertemplate": ""}
    else:
        dots = {"mode": "lines+markers", "marker": {"size": 5}} if len(series) <= _MOST_DOTS else {}
        yield _points(series.thinned()) | line | dots


def _points(series: Series) -> Trace:
    return {"x": series.steps.tolist(), "y": [float(f"{value:.6g}") for value in series.values]}


def _marks(story: Story, series: Series, name: str | None) -> Iterator[Trace]:
    """Along the top, whatever may explain a turn in the curve."""
    tenures = [tenure for tenure in story.tenures if tenure.counts]
    kinds: list[tuple[str, str, str, Sequence[object]]] = []
    if name in ("loss", "lr", "samples", None):
        resumes = [tenure.first_step for tenure in tenures if tenure.first_step]
        kinds.append(("resumed", "triangle-right", story.colour, resumes))
    if name in ("loss", None):
        failures = (
            event for tenure in tenures for event in tenure.events if event.kind in ("failure", "failed")
        )
        kinds.append(("failure", "x", RED, [step for event in failures if (step := event.facts.get("step"))]))
    if name in ("loss", "eval/loss"):
        kinds.append(("not finite", "circle-open", RED, series.broken_steps()))
    for what, symbol, colour, steps in kinds:
        if shown := spaced(steps):
            yield {
                "x": shown,
                "y": [0.96] * len(shown),
                "yaxis": "y2",
                "mode": "markers",
                "marker": {"symbol": symbol, "color": colour, "size": 9},
                "hovertemplate": what,
            }
