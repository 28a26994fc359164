"""A profile as one HTML page."""

from __future__ import annotations

from collections import Counter
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from memfit.profiling.curve import Point
from memfit.profiling.summary import comparison, headline, peak_explained, uses_of
from memfit.utils.text import format_shape, printable
from memfit.utils.units import format_bytes

if TYPE_CHECKING:
    from memfit.profiling.result import Profile


def page_of(profile: Profile) -> str:
    import jinja2

    from memfit.profiling import charts

    variants = {"Plain": profile.plain} | (
        {"Optimized": profile.optimized} if profile.optimized else {}
    )
    top = max(variant.peak_bytes for variant in variants.values())
    columns = {name: charts.columns_of(variant.timeline) for name, variant in variants.items()}
    sizes = profile.breakdown | {"inputs": profile.input_bytes}
    points = profile.frontier
    assets = files(__package__) / "assets"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (assets / name).read_text(encoding="utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"bytes": format_bytes, "printable": printable}
    return environment.get_template("report.html").render(
        profile=profile,
        headline=headline(profile),
        comparison=comparison(profile),
        variants=variants,
        peaks={name: peak_explained(variant) for name, variant in variants.items()},
        timelines={name: charts.timeline_chart(each, top) for name, each in columns.items()},
        colours=charts.COLOURS,
        sizes={kind: sizes[kind] for kind in charts.COLOURS if kind in sizes},
        curve=charts.frontier_chart(points) if points else "",
        points=[(point, line_for(point) if point != points[-1] else "") for point in points],
        data={
            "axes": [charts.LEFT, charts.RIGHT],
            "timelines": [
                [[e.phase, printable(e.module), printable(e.op), e.bytes] for e in entries]
                for entries in columns.values()
            ],
            "modules": _modules(profile),
            "saved": _saved(profile),
        },
    )


def line_for(point: Point) -> str:
    """The budget is rounded up, so that it still fits."""
    unit, suffix = (2**20, "MiB") if point.bytes >= 2**23 else (2**10, "KiB")
    tenths = -(-point.bytes * 10 // unit)
    return f'memfit.optimize(model, budget="{tenths // 10}.{tenths % 10}{suffix}")'


def _modules(profile: Profile) -> list[dict[str, Any]]:
    places = {module.name: place for place, module in enumerate(profile.modules)}
    rows = []
    for module in profile.modules:
        parent = module.name.rpartition(".")[0]
        while parent not in places:
            parent = parent.rpartition(".")[0]
        sizes = module.parameter_bytes, module.saved_bytes, module.kept_bytes, module.peak_bytes
        texts = module.name or "(all)", module.type, uses_of(module)
        name, kind, uses = map(printable, texts)
        cells = [name, kind, *sizes, uses]
        rows.append({"parent": places[parent] if module.name else None, "cells": cells})
    return rows


def _saved(profile: Profile) -> list[list[Any]]:
    """A module that runs many times saves the same again and again, and gets one row for it."""
    rows = []
    for row, count in Counter(profile.saved).most_common():
        texts = row.module, row.op, row.slot, format_shape(row.shape), ", ".join(row.gradients)
        *what, gradients = map(printable, texts)
        rows.append([*what, count, count * row.bytes, gradients or "none", row.form])
    return rows
