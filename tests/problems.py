"""Planning problems for tests."""

from dataclasses import replace

from hypothesis import strategies as st

from memfit.plan import Code, Link, Node, Op, Plan, Problem, Value


def chain(length, size=1000):
    """Each op reads the last one's result, and each node needs one of them."""
    values = tuple(Value(size, min(index + 2, length)) for index in range(length))
    ops = tuple(
        Op((index - 1,)[:index], (index,), 1.0, before=size * (index > 0), after=2 * size)
        for index in range(length)
    )
    nodes = tuple(Node((v,), 2.0, size, size, 2 * size) for v in reversed(range(length)))
    return Problem(values, ops, nodes)


@st.composite
def problems(draw, max_ops=12):
    """Graphs with skips, two-result ops, in-place ops, pinned values and both kinds of code."""
    sizes, ops, readable = [], [], []
    for _ in range(draw(st.integers(1, max_ops))):
        inputs = (
            draw(st.lists(st.sampled_from(readable), max_size=2, unique=True)) if readable else []
        )
        pinned = draw(st.integers(0, 7)) == 0
        made = {v for op in ops for v in op.outputs}
        in_place = not pinned and inputs and inputs[0] in made and draw(st.booleans())
        if in_place:
            readable.remove(inputs[0])
            new = [sizes[inputs[0]]]
        else:
            new = draw(st.lists(st.integers(1, 9).map((100).__mul__), min_size=1, max_size=2))
        outputs = tuple(range(len(sizes), len(sizes) + len(new)))
        sizes += new
        readable += outputs
        seconds, workspace = float(draw(st.integers(1, 9))), draw(st.sampled_from([0, 0, 150]))
        op = Op(tuple(inputs), outputs, seconds, workspace, tuple(inputs[:1]) if in_place else ())
        ops.append(Op((), (), seconds) if pinned else op)

    made = {v for op in ops for v in op.outputs}
    values = []
    for index, size in enumerate(sizes):
        readers = [place for place, op in enumerate(ops) if index in op.inputs + op.outputs]
        exact = draw(st.sampled_from([None, None, True, False]))
        has_code = exact is not None and index in readable and index in made
        code = Code(size // 20, exact, 0.5, 0.5) if has_code else None
        values.append(Value(size, max(readers, default=0) + 1, code=code))
    needs = st.lists(st.sampled_from(readable), min_size=1, max_size=2, unique=True)
    groups = sorted(draw(st.lists(needs, min_size=1, max_size=max_ops)), key=max, reverse=True)
    nodes = tuple(Node(tuple(group), 5.0, 200, 100, 300) for group in groups)
    return Problem(tuple(values), tuple(ops), nodes)


def with_link(problem, seconds_per_byte, host_bytes=2**40):
    values = tuple(replace(value, sending_seconds=1e-6) for value in problem.values)
    link = Link(seconds_per_byte, 2 * seconds_per_byte, host_bytes)
    return replace(problem, values=values, link=link)


@st.composite
def plans(draw, problem):
    some = st.frozensets(st.integers(0, len(problem.values) - 1))
    return Plan(draw(some), draw(some), {v: draw(st.integers(1, 3)) for v in draw(some)})
