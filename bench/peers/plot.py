"""The results as a picture: speed over torch fused, by model and by size."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator
from PIL import Image

from .cases import BITSANDBYTES, FLASHOPTIM, PYTHON, TORCH, TORCHAO, C
from .results import Run, Spread
from .shapes import MODELS, SIZES, parameter_count

_TITLES = {
    "gpt2": "GPT-2",
    "llama": "Llama layers",
    "resnet50": "ResNet-50",
    "lora": "LoRA adapter",
    "odd-rows": "odd rows",
}
_OURS = {"bf16": "#0b3c78", "fp32": "#3d8fdd"}
_PEERS = {BITSANDBYTES: "#e69f00", TORCHAO: "#b5508f", FLASHOPTIM: "#009e73"}
_NAMES = {color: peer for peer, color in _PEERS.items()}
_GREY = "#555555"


def _over_torch(run: Run, contender: str, *case: str) -> Spread | None:
    name = "/".join(case)
    found = (result.speedup(contender, TORCH) for result in run.results if result.name == name)
    return next(found, None)


def _bars(run: Run, device: str, model: str) -> list[tuple[str, Spread]]:
    bars = [(color, _over_torch(run, PYTHON, device, v, model)) for v, color in _OURS.items()]
    bars += [(c, _over_torch(run, peer, device, "8bit-peers", model)) for peer, c in _PEERS.items()]
    return [(color, spread) for color, spread in bars if spread]


def _draw_models(axes: Axes, run: Run, device: str) -> None:
    place, ticks = 0.0, {}
    for model in MODELS:
        if not (bars := _bars(run, device, model)):
            continue
        ticks[place + (len(bars) - 1) / 2] = _TITLES[model]
        for color, (low, median, high) in bars:
            axes.barh(place, median, height=0.9, color=color)
            axes.hlines(place, low, high, color="#999999", linewidth=1)
            # Too short a bar does not show its colour.
            label = f"{median:.2f}" if median >= 0.1 else f"{median:.3f} {_NAMES.get(color, '')}"
            axes.text(high, place, f" {label}", va="center", fontsize=8)
            place += 1
        place += 0.7
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.tick_params(axis="y", length=0)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.axvline(1, color=_GREY, linewidth=1, linestyle=":")
    axes.set_xlabel("times as fast as torch fused in fp32")


def _draw_sizes(axes: Axes, run: Run, device: str) -> None:
    counts = {size: parameter_count(shapes) for size, shapes in SIZES.items()}
    for variant, color in _OURS.items():
        for route, style in (PYTHON, "o-"), (C, "--"):
            found = {counts[size]: _over_torch(run, route, device, variant, size) for size in SIZES}
            points = {count: spread for count, spread in found.items() if spread}
            if points:
                low, median, high = zip(*points.values(), strict=True)
                axes.plot(list(points), median, style, color=color, markersize=4)
                if route == PYTHON:
                    axes.fill_between(list(points), low, high, color=color, alpha=0.15, lw=0)
    axes.axhline(1, color=_GREY, linewidth=1, linestyle=":")
    axes.set_xscale("log")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xticks(list(counts.values()), list(counts), fontsize=8)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("parameters")
    axes.set_ylabel("times as fast")
    for style, label in ("o-", "through Python"), ("--", "through C"):
        axes.plot([], [], style, color=_GREY, markersize=4, label=label)
    axes.legend(frameon=False)


def draw(run: Run, path: Path) -> bool:
    """Draws nothing, and returns False, if the run has none of the cases that are shown."""
    panels = {}
    for device in run.hardware:
        models = any(_bars(run, device, model) for model in MODELS)
        sizes = any(_over_torch(run, PYTHON, device, v, size) for v in _OURS for size in SIZES)
        if models or sizes:
            panels[device] = [_draw_models] * models + [_draw_sizes] * sizes
    if not panels:
        return False

    figure = Figure(figsize=(9, 4.2 * len(panels)), layout="constrained")
    for row, (device, painters) in zip(
        figure.subfigures(len(panels), squeeze=False).flat, panels.items(), strict=True
    ):
        row.suptitle(f"One AdamW step on {run.hardware[device]}", parse_math=False)
        for axes, paint in zip(
            row.subplots(1, len(painters), squeeze=False).flat, painters, strict=True
        ):
            paint(axes, run, device)
            axes.spines[["top", "right"]].set_visible(False)
        colors = {f"optim8, {variant} weights": color for variant, color in _OURS.items()}
        shown = {color for model in MODELS for color, _ in _bars(run, device, model)}
        colors |= {f"{peer} 8-bit": color for peer, color in _PEERS.items() if color in shown}
        handles = [Patch(color=color, label=label) for label, color in colors.items()]
        row.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)
    # A palette takes a third of the bytes.
    with Image.open(path) as picture:
        small = picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    small.save(path, optimize=True)
    return True
