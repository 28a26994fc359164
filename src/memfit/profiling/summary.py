"""A profile as text."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from memfit.profiling.timeline import peak_of
from memfit.utils.text import format_table, printable
from memfit.utils.units import format_bytes

if TYPE_CHECKING:
    from memfit.profiling.result import Profile, Variant
    from memfit.profiling.rows import ModuleRow

LISTED = 15
"""How many modules are printed."""
_DURING = {
    "forward": "in the forward pass",
    "loss": "in the loss",
    "backward": "in the backward pass",
    "recompute": "while backward recomputes",
    "optimizer": "in the optimizer's step",
}


def headline(profile: Profile) -> str:
    peak = profile.peak
    where = ", ".join(filter(None, [peak.module, peak.op]))
    return printable(
        f"{profile.title} on {profile.device}: peak {format_bytes(profile.peak_bytes)} "
        f"({'predicted' if profile.predicted else 'measured'}), in {peak.phase}"
        + (f" ({where})" if where else "")
    )


def peak_explained(variant: Variant) -> str:
    """When it comes and what it is made of, in two sentences."""
    peak = peak_of(variant.timeline)
    where = " of ".join(filter(None, [peak.op, peak.module]))
    parts = [
        f"{format_bytes(size)} of {kind.replace('_', ' ')}"
        for kind, size in Counter(peak.breakdown).most_common()
        if size and 100 * size >= peak.bytes
    ]
    when = f"The peak comes {_DURING[peak.phase]}" + (f", at {where}." if where else ".")
    return printable(f"{when} It is {', '.join(parts)}." if parts else when)


def comparison(profile: Profile) -> str:
    """Plain beside optimized, in a sentence."""
    plain, optimized = profile.plain, profile.optimized
    if optimized is None:
        return ""
    share = f"{optimized.peak_bytes / max(plain.peak_bytes, 1):.0%}"
    least = f"The least budget is {format_bytes(profile.minimum_bytes or 0)}."
    if profile.is_optimized:
        return f"That is {share} of plain PyTorch's {_figure(plain)}. {least}"
    return (
        f"{profile.advised} would take {_figure(optimized)}, which is {share}, in about "
        f"{optimized.slowdown:.2f} of the time. {least}"
    )


def uses_of(module: ModuleRow) -> str:
    """Such as "input for weight"."""
    sizes, has_many_ops = Counter[str](), len({row.op for row in module.saved}) > 1
    for row in module.saved:
        needs = " and ".join(name.removeprefix(f"{module.name}.") for name in row.gradients)
        what = f"{row.op} {row.slot}".strip() if has_many_ops or not row.slot else row.slot
        sizes[f"{what} for {needs or 'no gradient'}"] += row.bytes
    largest = sizes.most_common(3)
    return "; ".join(text for text, size in largest if 20 * size >= largest[0][1])


def summary_of(profile: Profile) -> str:
    sizes = profile.breakdown | {"inputs": profile.input_bytes, "total": profile.total_bytes}
    total = max(profile.total_bytes, 1)
    kinds = [(k.replace("_", " "), format_bytes(v), f"{v / total:.0%}") for k, v in sizes.items()]
    parts = [
        "\n".join(filter(None, [headline(profile), comparison(profile)])),
        format_table([("at the peak", "bytes", "share"), *kinds], right=(1, 2)),
        _largest_modules(profile),
        *profile.notes,
    ]
    return "\n\n".join(filter(None, parts))


def _figure(variant: Variant) -> str:
    return format_bytes(variant.peak_bytes) + (" (predicted)" if variant.predicted else "")


def _largest_modules(profile: Profile) -> str:
    if savers := [module for module in profile.modules if module.saved]:
        rows = sorted(savers, key=lambda module: -sum(row.bytes for row in module.saved))
        table = [["module", "type", "saves", "optimized", "what, for which gradient"]]
        for m in rows[:LISTED]:
            sizes = map(format_bytes, (m.saved_bytes, m.kept_bytes))
            table.append([m.name or "-", m.type, *sizes, uses_of(m)])
        text = format_table(table, right=(2, 3))
    else:
        running = {entry.module for entry in profile.timeline}
        rows = [module for module in profile.modules if module.name in running]
        rows.sort(key=lambda module: -module.peak_bytes)
        levels = [(m.name or "-", m.type, format_bytes(m.peak_bytes)) for m in rows[:LISTED]]
        text = format_table([("module", "type", "peak"), *levels], right=(2,))
    return text + (f"\n... and {len(rows) - LISTED} more" if len(rows) > LISTED else "")
