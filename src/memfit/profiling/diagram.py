"""`graph`: the ops of a call, drawn with Graphviz."""

from __future__ import annotations

import colorsys
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import graphviz

from memfit.inference.examples import accepting_a_dict
from memfit.profiling.op_log import GraphNode, LoggedOp, logged_ops
from memfit.profiling.sandbox import Sandbox
from memfit.profiling.step import ProfiledStep
from memfit.utils.text import format_shape, printable
from memfit.utils.units import format_bytes

NO_DOT = (
    "Drawing a graph needs Graphviz's dot program. Install it with `apt install graphviz`, "
    "`brew install graphviz` or `conda install graphviz`, or save the graph as a .dot file."
)
Attributes = Mapping[str, Any]
_FONT = {"fontname": "Helvetica", "fontsize": "10"}


class Diagram(graphviz.Digraph):  # type: ignore[misc]
    """Says how to get `dot` where it is missing."""

    def pipe(self, *args: Any, **kwargs: Any) -> Any:
        with _explaining():
            return super().pipe(*args, **kwargs)

    def render(self, *args: Any, **kwargs: Any) -> Any:
        with _explaining():
            return super().render(*args, **kwargs)


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except graphviz.ExecutableNotFound as error:
        error.args = (NO_DOT,)
        raise


@accepting_a_dict
def graph(
    target: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    node_label: Callable[[GraphNode], str | None] | None = None,
    node_attrs: Callable[[GraphNode], Attributes | None] | Attributes | None = None,
) -> graphviz.Digraph:
    """The ops of one call, grouped by module, with one colour for each storage.

    Args:
        target: A module or a function, optimized or not.
        args: A tensor, a tuple, or a dict: of keyword arguments, or else the one argument.
        kwargs: Its keyword arguments.
        node_label: Gives a node's text, or None for the usual. A node has `op`, `module`, `shape`,
            `dtype`, `bytes`, `storage` and `form`.
        node_attrs: Graphviz attributes for all nodes, or a function that gives those of one.
    """
    step = ProfiledStep("graph", target, args, kwargs, None)
    if node_label is not None and not callable(node_label):
        raise TypeError(f"node_label must be a function of a node, not {node_label!r:.60}.")
    if not (node_attrs is None or callable(node_attrs) or isinstance(node_attrs, Mapping)):
        raise TypeError(
            f"node_attrs must be a dict or a function of a node, not {node_attrs!r:.60}."
        )
    with Sandbox(step) as sandbox:
        entries = logged_ops(sandbox)
    storages = dict.fromkeys(entry.node.storage for entry in entries)
    colours = dict(zip(storages, _colours(), strict=False))
    modules = sandbox.tracker.names.modules

    def draw(into: graphviz.Digraph, members: list[tuple[int, LoggedOp]], depth: int) -> None:
        for call, group in itertools.groupby(members, lambda m: m[1].calls[depth : depth + 1]):
            if not call:
                for index, (node, *_) in group:
                    label = node_label(node) if node_label else None
                    own = node_attrs(node) if callable(node_attrs) else node_attrs
                    usual = _attributes(node, label, colours[node.storage])
                    into.node(f"n{index}", _attributes=_as_text(usual | dict(own or {})))
            elif name := call[0][0]:
                with into.subgraph(name=f"cluster_{call[0][1]}") as cluster:
                    cluster.attr(
                        **_as_text({"label": name, "tooltip": type(modules.get(name)).__name__})
                    )
                    draw(cluster, list(group), depth + 1)
            else:
                draw(into, list(group), depth + 1)

    diagram = Diagram(
        "memfit",
        graph_attr=_FONT
        | {"style": "rounded", "color": "gray60", "labeljust": "l", "ranksep": ".3"},
        node_attr=_FONT | {"shape": "box", "height": "0.3"},
        edge_attr={"color": "gray30", "arrowsize": "0.6"},
    )
    # An op that is tied to nothing, such as batch norm's count of batches, is left out.
    tied = {read for entry in entries for read in entry.reads}
    draw(diagram, [(i, e) for i, e in enumerate(entries) if e.reads or i in tied], 0)
    diagram.edges((f"n{r}", f"n{index}") for index, e in enumerate(entries) for r in e.reads)
    return diagram


def _attributes(node: GraphNode, label: str | None, colour: str) -> dict[str, Any]:
    use = f"\n{format_bytes(node.bytes)} {node.form}" if node.form else ""
    is_gone = node.form in ("recomputed", "shape", "code", "offloaded")
    return {
        "label": f"{node.op}\n{format_shape(node.shape)}{use}" if label is None else label,
        "fillcolor": colour,
        "style": "filled" + ",rounded" * (node.op in ("input", "output")) + ",dashed" * is_gone,
        "penwidth": 2.5 if node.form and not is_gone else 1,
    }


def _as_text(attributes: Attributes) -> dict[str, str]:
    """Graphviz would read backslashes, entities and angle brackets."""

    def escaped(text: str) -> str:
        lines = (printable(line).replace("\\", "\\\\") for line in text.split("\n"))
        return str(re.sub(r"&(?=#?\w+;)", "&amp;", "\\n".join(lines)))

    return {name: graphviz.nohtml(escaped(str(value))) for name, value in attributes.items()}


def _colours() -> Iterator[str]:
    """Light ones, each new, and each far in hue from the last."""
    used = set()
    for index in itertools.count():
        hue, light, vivid = (index * step % 1 for step in (0.618034, 0.414214, 0.732051))
        shares = colorsys.hls_to_rgb(hue, 0.7 + 0.17 * light, 0.5 + 0.45 * vivid)
        colour = "#" + bytes(round(255 * share) for share in shares).hex()
        if colour not in used or index > 10**5:
            used.add(colour)
            yield colour
