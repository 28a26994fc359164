"""A graph as the kernels that will run, and the memory that they hold.

Under Inductor most results are never stored. For `y = relu(x @ w + b) @ v`:

    kernel      reads       inlines     stores
    mm          x, w                    mm
    relu        mm, b       add         relu, in place of mm
    mm_1        relu, v                 y

This is Inductor's own choice where that is known, and elsewhere the one that takes less memory. It
is also imposed on Inductor, so the two agree. A result is *optional* if only backward wants it
stored: the forward pass then writes it only if the plan keeps it. Without fusion, each op that is
no view is a kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from memfit.compile.graphs import nodes
from memfit.compile.graphs.nodes import Kind
from memfit.compile.graphs.sizes import Sizes

MOST_READS, MOST_SHARED_READS, MOST_OPS = 8, 4, 24
"""Beyond these, Inductor stores a pointwise result. The second is for one with several readers."""
SHRINKS = 8
"""A fused kernel that reads so many times what it writes runs as early as it can."""

Reads = dict[fx.Node, bool]
"""Stored tensors, and whether each is read element by element, so that it can be overwritten."""


@dataclass(eq=False)
class Kernel:
    node: fx.Node
    kind: Kind
    outputs: list[fx.Node]
    inlined: list[fx.Node]
    """The nodes that it computes, `node` among them."""
    inputs: Reads
    """What it reads if all optional results are stored, as in a replay."""
    reads: Reads
    """What it reads if none is."""
    numbers: list[fx.Node]
    is_optional: bool
    place: float
    overwrites: fx.Node | None = None


class _Expression(NamedTuple):
    reads: Reads
    ops: int = 0
    is_costly: bool = False


class Load(NamedTuple):
    before: int
    after: int


def ancestors(starts: Iterable[fx.Node], stops: Collection[fx.Node] = ()) -> set[fx.Node]:
    found, pending = set(starts), [node for node in starts if node not in stops]
    while pending:
        for parent in pending.pop().all_input_nodes:
            if parent not in found:
                found.add(parent)
                pending += [parent] * (parent not in stops)
    return found


class Kernels:
    def __init__(
        self,
        graph: fx.Graph,
        results: list[fx.Node],
        sizes: Sizes,
        is_fused: bool,
        saved: Collection[fx.Node] = (),
        given: Mapping[fx.Node, fx.Node] | None = None,
    ) -> None:
        """`given` nodes are not computed, but stand for these nodes of another graph."""
        self._given, self._sizes = given or {}, sizes
        unread = [node for node in graph.nodes if node.op == "call_function" and not node.users]
        effects = set(unread).difference(saved)
        self._core = ancestors([*results, *effects], self._given)
        wanted = self._core | ancestors(saved)
        self._places = {node: place for place, node in enumerate(graph.nodes) if node in wanted}
        computed = [n for n in self._places if n.op == "call_function" and n not in self._given]
        self._kinds = {node: nodes.kind_of(node, is_fused) for node in computed}
        self.results = {nodes.base_of(node) for node in results}
        self._saved = {nodes.base_of(node) for node in saved}
        self._readers: defaultdict[fx.Node, list[fx.Node]] = defaultdict(list)
        self._library_calls: dict[fx.Node, int] = {}
        """For each node, how many come before it."""
        self._note_readers()
        self._expressions: dict[fx.Node, _Expression] = {}
        self.makers: dict[fx.Node, Kernel] = {}
        """For each stored tensor, tuple and number."""
        self.in_order = sorted(self._find(), key=lambda kernel: kernel.place)
        self.last_reads = {r: i for i, kernel in enumerate(self.in_order) for r in kernel.reads}

    def _note_readers(self) -> None:
        calls = 0
        for node, kind in self._kinds.items():
            self._library_calls[node] = calls
            calls += kind is Kind.LIBRARY and node in self._core and not nodes.is_getitem(node)
            for parent in node.all_input_nodes if kind not in (Kind.VIEW, Kind.NUMBER) else ():
                self._readers[nodes.base_of(parent)].append(node)

    def _find(self) -> Iterator[Kernel]:
        for node in self._places:
            if node in self.makers:
                continue
            if (kind := self._kinds.get(node)) is None:
                reads = self._boundary(node, True) if nodes.is_tensor(node) else {}
                self._expressions[node] = _Expression(reads)
                continue
            expression = self._expressions[node] = self._expression_of(node, kind)
            is_inline = kind in (Kind.VIEW, Kind.POINTWISE)
            is_core = node in self._core and (not is_inline or self._is_stored(node, expression))
            if is_inline and not is_core and not self._is_wanted_by_backward(node):
                continue
            kernel = self._kernel(node, kind, expression.reads, is_optional=not is_core)
            for made in self._with_items(node):
                self.makers[made] = kernel
                if is_core or not is_inline:
                    reads = {made: True} if nodes.is_tensor(made) else {}
                    self._expressions[made] = _Expression(reads)
            yield kernel

    def _boundary(self, node: fx.Node, is_aligned: bool) -> Reads:
        view = self._given.get(node, node)
        while node in self._given and nodes.is_view(view):
            view, is_aligned = view.all_input_nodes[0], is_aligned and nodes.keeps_places(view)
        return {view: is_aligned}

    def _expression_of(self, node: fx.Node, kind: Kind) -> _Expression:
        reads: Reads = {}
        parts = [self._expressions[parent] for parent in node.all_input_nodes]
        for position, part in enumerate(parts):
            _merge(reads, part.reads, _is_aligned(node, kind, position))
        is_costly = nodes.name_of(node) in nodes.TRANSCENDENTAL | nodes.COUNTER_BASED
        ops = sum(part.ops for part in parts) + (kind is not Kind.VIEW)
        return _Expression(reads, ops, is_costly or any(part.is_costly for part in parts))

    def _is_stored(self, node: fx.Node, expression: _Expression) -> bool:
        if self._kinds[node] is Kind.VIEW:
            return False
        readers = [reader for reader in self._readers[node] if reader in self._core]
        if node in self.results or any(self._kinds[each] is Kind.LIBRARY for each in readers):
            return True
        is_shared, count = len(readers) > 1, len(expression.reads)
        if count > MOST_READS or expression.ops > MOST_OPS:
            return True
        if is_shared and (expression.is_costly or count > MOST_SHARED_READS):
            return True
        # Computed later, inside its readers, it would keep all that it reads alive until then.
        waits = any(self._library_calls[each] > self._library_calls[node] for each in readers)
        read = sum(map(self._sizes.nbytes, expression.reads))
        return waits and read > (1.5 if is_shared else 2.5) * self._sizes.nbytes(node)

    def _is_wanted_by_backward(self, node: fx.Node) -> bool:
        if self._kinds[node] is Kind.VIEW:
            return False
        kinds = (self._kinds[reader] for reader in self._readers[node])
        return node in self._saved or Kind.LIBRARY in kinds

    def _with_items(self, node: fx.Node) -> Iterator[fx.Node]:
        yield node
        if not nodes.is_tensor(node):
            for user in node.users:
                if nodes.is_getitem(user) and user in self._kinds:
                    yield from self._with_items(user)

    def _kernel(self, node: fx.Node, kind: Kind, reads: Reads, is_optional: bool) -> Kernel:
        inlined, inputs, numbers = {node: True}, Reads(), dict[fx.Node, None]()
        pending = [node]
        while pending:
            reader = pending.pop()
            for position, parent in enumerate(reader.all_input_nodes):
                is_aligned = inlined[reader] and _is_aligned(reader, self._kinds[reader], position)
                if parent in self._kinds and parent not in self.makers:
                    if parent not in inlined or (inlined[parent] and not is_aligned):
                        inlined[parent] = is_aligned
                        pending.append(parent)
                elif nodes.is_tensor(parent):
                    _merge(inputs, self._boundary(parent, is_aligned), True)
                else:
                    numbers[parent] = None
        outputs = [each for each in self._with_items(node) if nodes.is_tensor(each)]
        place = float(self._places[node])
        kernel = Kernel(
            node, kind, outputs, [*inlined], inputs, reads, [*numbers], is_optional, place
        )
        if node not in self._core or self._should_run_early(kernel):
            kernel.place = self._earliest_place(kernel)
        return kernel

    def _should_run_early(self, kernel: Kernel) -> bool:
        """Beside the kernel that it reads it can be fused with that, and holds nothing alive."""
        if kernel.kind is not Kind.REDUCTION or not all(r in self.makers for r in kernel.inputs):
            return False
        read = sum(map(self._sizes.nbytes, kernel.inputs))
        return read >= SHRINKS * self._sizes.nbytes(kernel.node)

    def _earliest_place(self, kernel: Kernel) -> float:
        """The sort is stable, so a kernel stays behind an earlier one with the same place."""
        makers = (self.makers.get(each) for each in (*kernel.inputs, *kernel.numbers))
        places = [maker.place for maker in makers if maker]
        if kernel.node not in self._core:
            places += [self._places[node] for node in kernel.inlined if node in self._core]
        return max(places, default=-1.0)

    def choose_overwrites(self, can_overwrite: Callable[[fx.Node], bool]) -> None:
        for index, kernel in enumerate(self.in_order):
            options = () if kernel.is_optional else self.overwritable(kernel, kernel.reads)
            free = (r for r in options if self.last_reads[r] == index and can_overwrite(r))
            kernel.overwrites = next(free, None)

    def overwritable(self, kernel: Kernel, reads: Reads) -> list[fx.Node]:
        """Those that are just like the kernel's result, and that it is done with as it writes."""
        if kernel.kind not in (Kind.POINTWISE, Kind.SCATTER):
            return []
        form = kernel.node.meta["val"].dtype, self._sizes.nbytes(kernel.node)
        aligned = [read for read, is_aligned in reads.items() if is_aligned]
        return [r for r in aligned if (r.meta["val"].dtype, self._sizes.nbytes(r)) == form]

    def released(self, tensor: fx.Node) -> int:
        """The first kernel during which it takes no memory of its own."""
        if tensor in self.results:
            return len(self.in_order) + 1
        last = self.last_reads[tensor]
        return last + (self.in_order[last].overwrites is not tensor)

    def loads(self, sizes: Sizes, held: Collection[fx.Node] = ()) -> list[Load]:
        """The bytes around each kernel and at the end. Of the inputs, only `held` ones count."""
        own = {tensor: sizes.nbytes(tensor) for tensor in held}
        level, found = sum(own.values()), []
        for index, kernel in enumerate(self.in_order):
            is_stored = not kernel.is_optional and not nodes.mutates(kernel.node)
            made = {tensor: sizes.nbytes(tensor) for tensor in kernel.outputs if is_stored}
            saving = sizes.nbytes(kernel.overwrites) if kernel.overwrites else 0
            found.append(Load(level, level + sum(made.values()) - saving))
            own |= made
            level += sum(made.values())
            for tensor in (*kernel.reads, *made):
                if self.last_reads.get(tensor, index) == index and tensor not in self.results:
                    level -= own.pop(tensor, 0)
        return [*found, Load(level, level)]


def _is_aligned(node: fx.Node, kind: Kind, position: int) -> bool:
    return position == 0 if kind is Kind.SCATTER else nodes.keeps_places(node)


def _merge(reads: Reads, more: Reads, is_aligned: bool) -> None:
    for tensor, aligned in more.items():
        reads[tensor] = reads.get(tensor, True) and aligned and is_aligned
