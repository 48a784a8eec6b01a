"""What a benchmark yields, and how that goes into docs/reference/performance.md."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Table:
    """Stands in the page between `<!-- bench:NAME -->` and `<!-- /bench -->`."""

    name: str
    heading: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        lines = [f"| {' | '.join(row)} |\n" for row in (self.heading, *self.rows)]
        return "".join([lines[0], "|---" * len(self.heading) + "|\n", *lines[1:]])

    def write(self, page: Path) -> None:
        place = re.compile(rf"(<!-- bench:{re.escape(self.name)} -->\n).*?(<!-- /bench -->)", re.S)
        text, found = place.subn(lambda marks: f"{marks[1]}\n{self.markdown()}\n{marks[2]}", page.read_text())
        if found != 1:
            raise RuntimeError(f"{page} needs one pair of lines <!-- bench:{self.name} --> and <!-- /bench -->")
        page.write_text(text)


@dataclass(frozen=True)
class Plot:
    """Lines on logarithmic axes, in plots/NAME.svg beside the page."""

    name: str
    x_label: str
    y_label: str
    xs: Sequence[float]
    x_ticks: Sequence[str]
    lines: Mapping[str, Sequence[float]]

    def write(self, page: Path) -> None:
        import matplotlib
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 3.6), layout="constrained")
        axes = figure.subplots()
        for label, ys in self.lines.items():
            axes.loglog(self.xs, ys, marker="o", markersize=4, label=label)
        axes.set(xlabel=self.x_label, ylabel=self.y_label)
        axes.set_xticks(self.xs, self.x_ticks)
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        axes.legend()
        (page.parent / "plots").mkdir(exist_ok=True)
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": self.name}):
            figure.savefig(page.parent / "plots" / f"{self.name}.svg", metadata={"Date": None, "Creator": None})


Result = Table | Plot


def figure(value: float) -> str:
    """Three significant digits, or every digit before the point."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0}f}"


def ratio(peer: float, ours: float) -> str:
    """How many times as fast we are, from two times. A loss stands out."""
    text = f"{figure(peer / ours)}x"
    return text if peer >= ours else f"**{text}**"
