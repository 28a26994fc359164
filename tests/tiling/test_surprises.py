"""Programs that can tell a deferred tensor from a real one, unless tiles take care."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracle import outside_view
from wide import IGNORED, LOGITS, WIDTH, LanguageModel, compare, cross_entropy, optimized, text

import memfit

tiled = partial(compare, exact=False)


def top_k(logits, labels):
    threshold = logits.topk(5).values[..., -1:].detach()
    return logits.masked_fill(logits < threshold, -torch.inf).logsumexp(-1).mean()


def rank_of_the_label(logits, labels):
    own = logits.gather(-1, labels.clamp(min=0)[..., None])
    return (own.squeeze(-1) * (logits == own).sum(-1)).mean()


COMPARED = {
    "amax": lambda z, y: z.amax(-1).mean(),
    "amin after tanh": lambda z, y: (z / 3).tanh().amin(-1).mean(),
    "amax of a slice": lambda z, y: z[:, 1:].amax(-1).mean(),
    "amax of log-probabilities": lambda z, y: z.log_softmax(-1).amax(-1).mean(),
    "largest magnitude": lambda z, y: torch.linalg.vector_norm(z, torch.inf, dim=-1).mean(),
    "top k": top_k,
    "rank": rank_of_the_label,
    "hinge": lambda z, y: (z - z.topk(3).values[..., -1:].detach()).relu().sum(-1).mean(),
}


@pytest.fixture
def uneven_rounding(monkeypatch):
    """Each row of a tile's product rounds by its place in the tile, whatever the processor does."""
    own = memfit.tiling.expressions.Cut.tile

    def tile(step, box, fetch):
        result = own(step, box, fetch)
        if step.call.info.name not in ("mm", "addmm") or result.size(1) == WIDTH:
            return result
        places = torch.arange(len(result), device=result.device) + len(result)
        return result.mul_(1 + 2**-22 * (places % 3)[:, None])

    monkeypatch.setattr(memfit.tiling.expressions.Cut, "tile", tile)


@pytest.mark.parametrize("name", COMPARED)
def test_logits_that_are_compared_with_their_own_elements(name, uneven_rounding):
    build = partial(LanguageModel, COMPARED[name], bias=True)
    model, peaks = tiled(build, batches=[text(71 * 2)] * 3, limit=0.6 * LOGITS)
    assert peaks[-1] <= 1.02 * memfit.report(model).planned_bytes


def zeroed_by_a_mask(logits, labels):
    logits = logits * 2
    logits[labels == IGNORED] = logits[0, 0].detach().clone()
    return cross_entropy(logits, labels.clamp(min=0))


NEEDING_ALL = {
    "the maximum of all": lambda z, y: z.max() + z.median(),
    "rows by a mask": lambda z, y: F.cross_entropy(z[y != IGNORED], y[y != IGNORED]),
    "masked_select": lambda z, y: z.masked_select((y != IGNORED)[..., None]).square().mean(),
    "assigned by a mask": zeroed_by_a_mask,
    "rows by index": lambda z, y: z[(y != IGNORED).nonzero(as_tuple=True)].square().mean(),
}


@pytest.mark.parametrize("name", NEEDING_ALL)
def test_ops_that_take_the_whole_tensor(name, uneven_rounding):
    tiled(partial(LanguageModel, NEEDING_ALL[name]), batches=[text()] * 3)


WRITES = {
    "data = deferred": lambda z: setattr(z, "data", z.data.clamp(-0.2, 0.2)),
    "data = real": lambda z: setattr(z, "data", torch.full(z.shape, 0.3)),
    "data.clamp_": lambda z: z.data.clamp_(-0.2, 0.2),
    "view of data": lambda z: z.data[1].mul_(0.5),
    "outside": lambda z: outside_view(z.detach()).clip(-0.2, 0.2, out=outside_view(z.detach())),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_behind_autograds_back_reaches_the_nodes_that_have_saved_it(write):
    def loss(logits, labels):
        squashed = logits.tanh()  # it saves its result, and `sin` its input
        earlier = squashed.sin().mean()
        write(squashed)
        return earlier + cross_entropy(squashed, labels)

    tiled(partial(LanguageModel, loss), batches=[text()] * 3)


def test_returned_logits_are_written_to_through_data():
    def step(model, *inputs):
        loss, logits = model(*inputs)
        logits.data.mul_(0.5)
        loss.backward()

    tiled(partial(LanguageModel, lambda z, y: (z.sin().mean(), z)), step, batches=[text()] * 3)


def test_reading_through_data_stores_nothing():
    def loss(logits, labels):
        return cross_entropy(logits, labels) + (logits.data.argmax(-1) == labels).float().mean()

    tiled(partial(LanguageModel, loss), batches=[text()] * 3, limit=0.6 * LOGITS)


def test_a_real_tensor_takes_its_data_from_a_deferred_one():
    def loss(logits, labels):
        holder = torch.zeros(1)
        holder.data = logits.detach().softmax(-1)
        return (holder * logits).sum(-1).mean()

    tiled(partial(LanguageModel, loss), batches=[text()] * 3)


@pytest.mark.parametrize("writes", [False, True])
def test_the_input_of_a_deferred_product_is_handed_to_numpy(writes):
    def build():
        def touch(_, inputs, output):
            outside_view(inputs[0])[0] *= 0.5 if writes else 1

        model = LanguageModel(cross_entropy)
        model.head.register_forward_hook(touch)
        return model

    if not writes:
        tiled(build, batches=[text()] * 2)
        return
    with pytest.raises(memfit.MemfitError, match="modified in place before that, by NumPy"):
        optimized(build(), exact=False)(*text())
