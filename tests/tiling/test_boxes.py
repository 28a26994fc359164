import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from memfit.layout import Layout
from memfit.tiling.boxes import part_of, reshape_groups, reshaped, tiles_of

sizes = st.lists(st.integers(1, 7), min_size=1, max_size=4)


@given(sizes, st.randoms(), st.floats(0.001, 1))
def test_tiles_cover_each_element_once(size, random, share):
    order = random.sample(range(len(size)), len(size))
    counts = torch.zeros([5 * length for length in size], device="cpu").permute(order)
    dims = random.sample(order, random.randint(0, len(order)))
    for box in tiles_of(Layout.of(counts), dims, share):
        part_of(counts, box).add_(1)
        assert all(len(box[dim]) == counts.size(dim) for dim in order if dim not in dims)
    assert counts.eq(1).all()


@given(sizes, st.randoms())
def test_a_box_keeps_its_elements_through_a_reshape(size, random):
    other = random.sample(size, len(size))
    other[:2] = [math.prod(other[:2])] if random.random() < 0.5 else other[:2]
    numbers = torch.arange(math.prod(size), device="cpu").view(size)
    starts = [random.randrange(length) for length in size]
    box = tuple(range(at, random.randint(at + 1, n)) for at, n in zip(starts, size, strict=True))
    parts = [part_of(numbers.view(other), each).flatten() for each in reshaped(box, size, other)]
    assert torch.equal(torch.cat(parts), part_of(numbers, box).flatten())
    for old, new in reshape_groups(size, other):
        assert math.prod(size[old]) == math.prod(other[new])
