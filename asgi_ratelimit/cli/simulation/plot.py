"""Drawing admitted and refused traffic over time."""

from datetime import UTC
from pathlib import Path
from typing import Any

from ...core.errors import install_hint
from ...core.units import spell_period
from ..access_log.record import moment_of
from ..output import Failure, Misuse
from .replay import ADMITTED, REFUSED, SHADOWED, Timeline

_FORMATS = (".png", ".svg", ".pdf")
# Told apart with any kind of colour vision.
_LAYERS = (
    (ADMITTED, "Admitted", "#4477aa"),
    (SHADOWED, "Admitted, but a shadow limit would refuse", "#ccbb44"),
    (REFUSED, "Refused", "#d55e00"),
)


def check_can_plot(path: Path) -> None:
    """Before the replay, which may be long."""
    if path.suffix.lower() not in _FORMATS:
        raise Misuse(f"--plot: name the file {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}")
    try:
        if not path.parent.is_dir():
            raise Misuse(f"--plot: there is no folder {path.parent}")
        import matplotlib  # noqa: F401
    except OSError as error:
        raise Misuse(f"--plot: {path.parent}: {error.strerror}") from None
    except ModuleNotFoundError:
        raise Misuse(f"for --plot, {install_hint('plot')}") from None


def draw(timeline: Timeline, path: Path) -> None:
    from matplotlib import dates, ticker
    from matplotlib.figure import Figure

    steps = timeline.steps()
    starts = [time for time, _ in steps]
    edges: Any = [moment_of(time) for time in (*starts, starts[-1] + timeline.width)]
    figure = Figure(figsize=(10, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    below = [0] * len(steps)
    for fate, label, colour in _LAYERS:
        own = [counts[fate] for _, counts in steps]
        above = [a + b for a, b in zip(below, own, strict=True)]
        if any(own) or fate != SHADOWED:
            label = f"{label}: {sum(own):,}"
            axes.stairs(above, edges, baseline=below, fill=True, color=colour, label=label, lw=0)
        below = above

    calendar: Any = dates  # its classes have no type hints
    locator = calendar.AutoDateLocator(tz=UTC, minticks=3)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(calendar.ConciseDateFormatter(locator, tz=UTC))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="Time (UTC)", ylabel=f"Requests per {spell_period(timeline.width)}")
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, None), axisbelow=True)
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper left", ncols=len(_LAYERS), frameon=False)
    try:
        figure.savefig(path, metadata={"Software": None} if path.suffix == ".png" else None)
    except OSError as error:
        raise Failure(f"--plot: {path} cannot be written ({error.strerror})") from None
