"""The plot and the table of what `curve.py` has measured."""

from __future__ import annotations

import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure
from workloads import WORKLOADS

OURS = ("budget=1.0", "default", "block's peak", "min")
PEERS = {
    "block checkpoint": ("s", "#d55e00"),
    "selective checkpoint": ("^", "#e69f00"),
    "torch.compile": ("D", "#009e73"),
}


def _in_order(results: dict[str, Any]) -> dict[str, Any]:
    return {name: results["workloads"][name] for name in WORKLOADS if name in results["workloads"]}


def plot(results: dict[str, Any], compiled_file: Path, path: Path) -> None:
    """`compiled_file` has what `compiled.py` has measured, if it exists."""
    beside = json.loads(compiled_file.read_text()) if compiled_file.exists() else {}
    compiled, hardware = beside.get("workloads", {}), results["hardware"]
    if beside.get("hardware", hardware) != hardware:
        hardware += f"; hollow: {beside['hardware']}"
    workloads = _in_order(results)
    figure = Figure(figsize=(13, 5.6), layout="constrained")
    panels = figure.subplots(2, 5, sharex=True).flat
    legend = {}
    for panel, (name, points) in zip(panels, workloads.items(), strict=False):
        ours = sorted(
            (points[label]["memory"], points[label]["time"]) for label in OURS if label in points
        )
        panel.axhline(1, color="0.85", linewidth=1)
        (legend["memfit"],) = panel.plot(*zip(*ours, strict=True), "o-", color="#0072b2")
        for label, (marker, colour) in PEERS.items():
            if point := points.get(label):
                (legend[label],) = panel.plot(point["memory"], point["time"], marker, color=colour)
        if others := compiled.get(name):
            ours = sorted((p["memory"], p["time"]) for p in others.values() if "budget" in p)
            line = panel.plot(*zip(*ours, strict=True), "o--", color="#0072b2", fillstyle="none")
            legend["memfit, compiled"], peer = line[0], others["compiled checkpoint"]
            (legend["block checkpoint, compiled"],) = panel.plot(
                peer["memory"], peer["time"], "s", color="#d55e00", fillstyle="none"
            )
        panel.set(title=name, xlim=(0, 1.08))
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(
        legend.values(), legend.keys(), loc="outside upper center", ncols=6, frameon=False
    )
    figure.supxlabel(f"peak memory over plain PyTorch's ({hardware})")
    figure.supylabel("step time over plain PyTorch's")
    figure.savefig(path, dpi=100)


def summary(results: dict[str, Any]) -> str:
    """A Markdown table, each cell the memory at the time."""
    workloads, labels = _in_order(results), (*PEERS, *OURS)
    rows = [["workload", "plain MiB", *labels], ["---"] * (len(labels) + 2)]
    for name, points in workloads.items():
        cells = [_cell(points[label]) if label in points else "" for label in labels]
        rows.append([name, f"{points['plain']['bytes'] / 2**20:.0f}", *cells])
    means = []
    for label in labels:
        found = [points[label] for points in workloads.values() if label in points]
        complete = len(found) == len(workloads)
        mean = {key: geometric_mean(p[key] for p in found) for key in ("memory", "time") if found}
        means.append(_cell(mean) if complete else "")
    rows.append(["geometric mean", "", *means])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(point: dict[str, float]) -> str:
    return f"{point['memory']:.3f} at {point['time']:.2f}"
