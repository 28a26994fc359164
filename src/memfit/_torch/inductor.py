"""The private names of Inductor that memfit uses, to hold it to a plan and to check that it has.

Left alone, Inductor merges two recomputations of one value, sorts the kernels anew, and holds freed
buffers for reuse. Here it fuses only within a *stretch* of the graph, which ends at each library
call and where memfit has put a mark, and it keeps the order. The code that it then writes says
exactly what is allocated when, so its memory is known before any of it is compiled.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from memfit import _torch
from memfit._torch import dynamo

REALIZE = "inductor_realize_to_strides"
"""In a node's `meta`: its result is stored here, and not computed again inside each reader."""
STRETCH, WORKSPACE = "memfit_stretch", "memfit_workspace"
TINY_BYTES = 2**16


def is_fallback(target: Any) -> bool:
    """Whether Inductor calls the eager kernel."""
    from torch._inductor.lowering import fallbacks, lowerings

    return target in fallbacks or target not in lowerings


def prefers_channels_last(module: fx.GraphModule) -> bool:
    from torch._inductor.graph import GraphLowering

    return GraphLowering.decide_layout_opt(module, is_inference=False)


class Audit(NamedTuple):
    """How to count one graph's memory, and whom to tell."""

    nbytes: Callable[[Any, torch.device], int]
    """Of a buffer, from an expression for its size in bytes."""
    inputs: Mapping[str, int]
    """The bytes that are freed with each placeholder."""
    negligible: int
    key: str
    """Tells Inductor's cache what the code was checked against, since a hit skips the check."""
    check: Callable[[int, int], None]
    """Takes the peak and the bytes at the end. It may raise `Abort`."""


def compile_audited(
    compiler: Callable[..., Any], module: fx.GraphModule, inputs: Sequence[Any], audit: Audit
) -> Any:
    config: Any = torch._inductor.config
    options = {
        "reorder_for_peak_memory": False,
        "allow_buffer_reuse": False,
        "_pre_fusion_custom_pass": _pass_type()(audit, config._pre_fusion_custom_pass),
    }
    with config.patch(options):
        return compiler(module, inputs)


@functools.cache
def _pass_type() -> Any:
    from torch._inductor import custom_graph_pass as passes

    class SchedulerPass(getattr(passes, "CustomSchedulerPass", passes.CustomGraphPass)):  # type: ignore[misc]
        def __init__(self, audit: Audit, users_pass: Any) -> None:
            self.audit, self.users_pass = audit, users_pass

        def __call__(self, nodes: list[Any]) -> list[Any]:
            nodes = self.users_pass(nodes) if self.users_pass else nodes
            graph = torch._inductor.virtualized.V.graph
            if not hasattr(graph, "parent"):  # not the body of a higher-order op
                _Steering(graph, nodes, self.audit)
            return nodes

        def uuid(self) -> Any:
            if self.users_pass is None:
                return self.audit.key
            users = getattr(self.users_pass, "uuid", lambda: None)()
            return users and (self.audit.key, users)

        def __deepcopy__(self, memo: object) -> Any:
            return self

    return SchedulerPass


class _Steering:
    """Takes over three methods of one `Scheduler`."""

    def __init__(self, graph: Any, nodes: list[Any], audit: Audit) -> None:
        self._graph, self._scheduler, self._audit = graph, graph.scheduler, audit
        self._stretches = dict(_stretches(nodes))
        self._successors: dict[Any, Any] = {}
        scheduler = graph.scheduler
        scheduler.can_fuse = functools.partial(self._can_fuse, scheduler.can_fuse)
        scheduler.codegen = functools.partial(self._codegen, scheduler.codegen)

    def _stretch_of(self, node: Any) -> int | None:
        return self._stretches.get(node.get_nodes()[0].get_name())

    def _can_fuse(self, can_fuse: Any, first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
        if self._stretch_of(first) != self._stretch_of(second):
            # Running statistics are copied back at the very end, and may as well be where made.
            is_copy = second.has_aliasing_or_mutation() and len(second.get_nodes()) == 1
            if not is_copy or self._total(second.used_buffer_names()) > TINY_BYTES:
                return False
        return bool(can_fuse(first, second, *args, **kwargs))

    def _codegen(self, codegen: Callable[[], None]) -> None:
        nodes = self._scheduler.nodes
        self._successors = dict(itertools.pairwise(nodes))
        for device in {node.get_device() for node in nodes if not node.is_extern()} - {None}:
            backend = self._scheduler.get_backend(device)
            backend.ready_to_flush = functools.partial(self._should_flush, backend.ready_to_flush)
        codegen()
        self._audit.check(*self._memory())

    def _should_flush(self, is_full: Callable[[], bool]) -> bool:
        """On the CPU a run of loops becomes one function, which frees nothing until it returns."""
        scheduler, node = self._scheduler, self._scheduler.current_node
        following = self._successors.get(node)
        if is_full() or following is None or self._stretch_of(node) != self._stretch_of(following):
            return True
        dead = scheduler.buffer_names_to_free - self._graph.wrapper_code.freed
        sizes = self._total(dead), self._total(following.get_buffer_names())
        return min(sizes) > self._audit.negligible

    def _total(self, names: Any) -> int:
        graph = self._graph
        buffers = [graph.try_get_buffer(name) for name in names - graph.removed_buffers]
        return sum(self._bytes_of(buffer) for buffer in buffers if buffer is not None)

    def _bytes_of(self, buffer: Any) -> int:
        ir = torch._inductor.ir
        layout = buffer.maybe_get_output_spec()
        if not isinstance(layout, ir.FixedLayout | ir.FlexibleLayout):
            return 0
        size = layout.storage_size() * layout.dtype.itemsize
        return self._audit.nbytes(size, layout.device)

    def _memory(self) -> tuple[int, int]:
        held, removed = dict(self._audit.inputs), self._graph.removed_buffers
        level = peak = sum(held.values())
        for line in self._graph.wrapper_code.lines:
            kind, made, workspace = type(line).__name__, [], 0
            if kind == "AllocateLine":
                made = [line.node]
            elif kind == "ReuseLine":
                held[line.reused_as.get_name()] = held.pop(line.node.get_name(), 0)
            elif kind in ("FreeLine", "FreeIfNotReusedLine"):
                level -= held.pop(line.node.get_name(), 0)
            elif kind.startswith("ExternKernel"):
                workspace = getattr(line.node.fx_node, "meta", {}).get(WORKSPACE, 0)
                if kind != "ExternKernelOutLine":
                    results = _torch.flatten([line.node, getattr(line.node, "outputs", ())])[0]
                    made = [each for each in results if _is_new_buffer(each)]
            for buffer in made:
                if (name := buffer.get_name()) not in removed and name not in held:
                    held[name] = self._bytes_of(buffer)
                    level += held[name]
            peak = max(peak, level + workspace)
        return peak, level


def _is_new_buffer(result: Any) -> bool:
    ir = torch._inductor.ir
    if not isinstance(result, ir.Buffer):
        return False
    kernel = result.inputs[0] if isinstance(result, ir.MultiOutput) else result
    return not getattr(kernel, "alias_names", ())


def _stretches(nodes: list[Any]) -> Iterator[tuple[str, int]]:
    stretch = mark = 0
    for node in nodes:
        origins = getattr(node.node, "origins", ())
        latest = max([mark, *(origin.meta.get(STRETCH, 0) for origin in origins)])
        stretch += node.is_extern() or latest > mark
        yield node.get_name(), stretch
        stretch, mark = stretch + node.is_extern(), latest


def compile_donating(
    compiler: Callable[..., Any], module: fx.GraphModule, inputs: Any, tangents: Sequence[str]
) -> Any:
    """Compile a backward graph that may overwrite the saved tensors and these tangents.

    torch would refuse `retain_graph=True` from then on. This copies what someone else still needs.
    """
    metadata: Any = torch._guards.TracingContext.get().fw_metadata
    names = [node.name for node in module.graph.find_nodes(op="placeholder")]
    saved, given = metadata.bw_donated_idxs or [], [names.index(name) for name in tangents]
    metadata.bw_donated_idxs = [*saved, *given]
    code = compiler(module, inputs)
    metadata.bw_donated_idxs = []
    saved_positions = saved[:]
    saved.clear()  # with tensor subclasses, a second record shares this list

    def backward(arguments: list[Tensor]) -> Any:
        shared = [each for each in given if not dynamo.is_only_reference(arguments, each)]
        for position in shared + saved_positions if _torch.graph_is_retained() else shared:
            arguments[position] = _copy_of(arguments[position])
        return code(arguments)

    backward._boxed_call = True  # type: ignore[attr-defined]
    return backward


def _copy_of(tensor: Tensor) -> Tensor:
    """With its strides, which may be padded."""
    storage, place = tensor.untyped_storage().clone(), tensor.storage_offset()
    return tensor.new_empty(0).set_(storage, place, tensor.shape, tensor.stride())
