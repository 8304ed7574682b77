"""A benchmark report as a picture."""

from pathlib import Path
from typing import Any

from ringbatch.errors import ResourceError, import_extra
from ringbatch.frames.spec import notation


def new_figure() -> Any:
    return import_extra("matplotlib.figure", "plot").Figure(figsize=(8, 4.2), layout="constrained")


def draw(figure: Any, report: dict[str, Any], path: Path) -> None:
    case, machine = report["case"], report["machine"]
    rates = {name: way["frames_per_second"] for name, way in report["ways"].items()}
    names = sorted(rates, key=lambda name: rates[name]["median"])
    median, low, high = ([rates[name][key] for name in names] for key in ("median", "low", "high"))
    axes = figure.subplots()
    axes.barh(names, median, color=["#1f77b4" if name in report["ratios"] else "#b0b0b0" for name in names])
    axes.hlines(names, low, high, color="black")
    for name, value, end in zip(names, median, high, strict=True):
        axes.annotate(f"{value:,.0f}", (end, name), xytext=(4, 0), textcoords="offset points", va="center")
    axes.set_xlim(0, 1.15 * max(high))
    axes.set_xlabel(f"frames a second: median and range of {case['rounds']} rounds")
    frames = notation(case["dtype"], case["shape"])
    axes.set_title(
        f"{frames} in batches of {case['batch_size']}, on {machine['cores']} cores of {machine['cpu']}", size=10
    )
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise ResourceError(f"can't write the plot to {path}: {error}") from error
