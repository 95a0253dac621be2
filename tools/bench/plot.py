"""`specc bench --plot`, which draws what a larger tree gains and what it costs."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from specc.runtime import SpeccError
from specc.tools.bench.decoding import BASELINE, Report, ratio

TREES = ("1", "1,1", "1,1,1,1", "2,1,1", "2,2,1", "2,2,1,1,1", "3,2,2,1", "auto")
_FORMATS = (".png", ".svg", ".pdf")


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise SpeccError(f"cannot draw {path}; end its name with one of {', '.join(_FORMATS)}")


def draw(report: Report, path: Path) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.suptitle(f"{report.hardware}, {report.prompts} prompts")
    panels = (_speedup, _trade_off, _one_pass)
    for axes, panel in zip(figure.subplots(1, 3), panels, strict=True):
        panel(axes, report)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def _fixed_modes(report: Report) -> list[str]:
    modes = [BASELINE, *report.path_seconds]
    return sorted(modes, key=lambda mode: report.overall[mode].nodes_per_step)


def _speedup(axes: Axes, report: Report) -> None:
    points = {mode: (f.nodes_per_step, f.speedup) for mode, f in report.overall.items()}
    fixed = _fixed_modes(report)
    axes.axhline(1, color="lightgrey")
    axes.plot(*zip(*(points[mode] for mode in fixed), strict=True), "o-")
    for mode, point in points.items():
        if mode not in fixed:
            axes.plot(*point, "*", markersize=14, color="C1")
        axes.annotate(mode, point, xytext=(5, 5), textcoords="offset points", fontsize=8)
    axes.margins(0.12)
    axes.set(title="Speed-up", xlabel="drafted nodes a step", ylabel="against incremental decoding")


def _trade_off(axes: Axes, report: Report) -> None:
    figures = [report.overall[mode] for mode in _fixed_modes(report)]
    nodes = [f.nodes_per_step for f in figures]
    costs = [ratio(f.tokens_per_step, f.speedup) for f in figures]
    axes.plot(nodes, [f.tokens_per_step for f in figures], "o-", color="C2", label="tokens a step")
    axes.plot(nodes, costs, "s-", color="C3", label="cost of a step, in incremental steps")
    axes.set(title="Acceptance and cost", xlabel="drafted nodes a step")
    axes.legend(frameon=False)


def _one_pass(axes: Axes, report: Report) -> None:
    modes = _fixed_modes(report)[1:]
    for index, label in enumerate(("one pass over the tree", "a pass for each path")):
        places = [place + 0.4 * index - 0.2 for place in range(len(modes))]
        heights = [1e3 * report.path_seconds[mode][index] for mode in modes]
        axes.bar(places, heights, width=0.4, label=label, color=("C0", "darkgrey")[index])
    axes.set_xticks(range(len(modes)), modes, fontsize=8)
    axes.set(title="Scoring a tree", xlabel="tree", ylabel="ms in the target")
    axes.legend(frameon=False)
