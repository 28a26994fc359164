"""A batch that is given as a dict."""

import pytest
import torch
import transformers
from torch import nn

import memfit


class ByKeyword(nn.Linear):
    def forward(self, x, shift=0):
        return (super().forward(x) + shift).tanh()


class ByDict(nn.Linear):
    def forward(self, batch, **options):
        return (super().forward(batch["x"]) + batch["shift"]).tanh()


class ByDictNamedAsItsKeys(nn.Linear):
    def forward(self, x, shift=None):
        return (super().forward(x["x"]) + x["shift"]).tanh()


class Wrapper(ByKeyword):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


def batch_of(n):
    return {"x": torch.randn(n, 64), "shift": torch.randn(n, 64)}


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("kind", [ByKeyword, ByDict, ByDictNamedAsItsKeys, Wrapper])
def test_a_dict_is_passed_as_the_model_takes_it(kind):
    model, batch = kind(64, 64).eval(), batch_of(32)
    args, kwargs = ((), batch) if issubclass(kind, ByKeyword) else ((batch,), {})
    assert memfit.profile(model, batch).peak_bytes == memfit.profile(model, args, kwargs).peak_bytes
    assert memfit.graph(model, batch).source == memfit.graph(model, args, kwargs).source
    assert memfit.frontier(model, batch)[-1] == memfit.frontier(model, args, kwargs)[-1]
    lean = memfit.optimize_inference(model, batch)
    torch.testing.assert_close(lean(*args, **kwargs), model(*args, **kwargs))


def test_the_largest_batch_is_the_same_for_either_reading():
    sizes = [memfit.max_batch_size(k(64, 64), batch_of, "24KiB") for k in (ByKeyword, ByDict)]
    assert sizes[0] == sizes[1] > 1


def test_a_misspelled_key_is_named():
    with pytest.raises(TypeError, match="shfit"):
        memfit.profile(ByKeyword(64, 64), {"x": torch.ones(64)}, {"shfit": 1})


def test_a_hugging_face_batch_and_its_cache():
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2Model(config).eval()
    batch = transformers.BatchEncoding({"input_ids": torch.randint(16, (1, 4))})
    assert memfit.graph(model, batch).source == memfit.graph(model, kwargs=batch).source
    with pytest.raises(memfit.MemfitError, match="Pass use_cache=False"):
        memfit.optimize_inference(model, batch)
