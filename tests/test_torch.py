"""What memfit relies on in torch's private parts. A failure here means that torch has changed."""

import re
import runpy
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from memfit import MemfitError, _torch
from memfit._torch import profiler_events

PRIVATE_NAMES = re.findall(
    r"\b_C\.((?:_autograd\.)?_[a-z]\w+)\b(?!\.)",
    Path(_torch.__file__).read_text() + Path(profiler_events.__file__).read_text(),
)


def test_a_torch_that_lacks_a_name_is_told_which_versions_work(monkeypatch):
    assert len(PRIVATE_NAMES) > 20
    for name in set(PRIVATE_NAMES) - {"_functions", "_profiler"}:
        with monkeypatch.context() as patch:
            patch.delattr(f"torch._C.{name}")
            with pytest.raises(MemfitError, match=r"works with torch 2\.11 to 2\.14"):
                runpy.run_path(_torch.__file__)


def test_storage_dies_with_its_last_tensor():
    tensor = torch.ones(4)
    storage = tensor.untyped_storage()
    assert _torch.has_tensors(storage)
    assert _torch.address_of(tensor[1:].untyped_storage()) == _torch.address_of(storage)
    reference = weakref.ref(storage)
    del storage
    assert reference() is not None
    storage = reference()
    del tensor
    assert not _torch.has_tensors(storage)
    del storage
    assert reference() is None


def test_witness_counts_writes_and_holds_no_memory():
    tensor = torch.ones(4, requires_grad=True) * 2
    witness, storage = _torch.version_counter_of(tensor), weakref.ref(tensor.untyped_storage())
    tensor[1:].add_(1)
    del tensor
    assert _torch.version_of(witness) == 1
    assert storage() is None


def test_ordinary_tensors():
    class Tagged(torch.Tensor):
        pass

    dense = torch.eye(2)
    assert all(map(_torch.is_ordinary, [dense, nn.Parameter(dense), dense.as_subclass(Tagged)]))
    assert not any(map(_torch.is_ordinary, [dense.to_sparse(), dense.to("meta")]))
    assert _torch.base_of(dense[0]) is dense
    assert _torch.negated_view(dense).is_neg()


def test_a_handler_can_detach_and_share_the_version():
    aliases = []

    class Detaching(_torch.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            with _torch.sharing_versions():
                aliases.append(_torch.detached(args[0]))
            return _torch.kernel_of(func)(*args, **(kwargs or {}))

    x = torch.ones(3, requires_grad=True) * 2
    with Detaching():
        assert torch.equal(x, x)
    x.add_(1)
    assert aliases[0].grad_fn is None
    assert _torch.version_of(aliases[0]) == 1


def test_safe_softmax_gives_zeros_for_a_masked_row():
    assert not _torch.safe_softmax(torch.full((1, 3), -torch.inf), 1).any()


def test_slots_show_packed_objects_and_settings():
    x = torch.ones(3, requires_grad=True)
    before = _torch.next_sequence_number()
    with saved_tensors_hooks(lambda tensor: "packed", lambda _: x):
        assert _torch.saved_tensor_hooks_are_set()
        node = nn.functional.hardtanh(x, 0, 6).grad_fn
    assert not _torch.saved_tensor_hooks_are_set()
    assert _torch.sequence_number(node) == before
    assert _torch.packed_in(node, "self") == _torch.all_packed(node) == ["packed"]
    assert _torch.setting_of(node, "max_val") == 6
    assert sorted(_torch.all_settings(node)) == [0, 6]
    assert _torch.is_generated(node)
    assert not _torch.is_generated(node.next_functions[0][0])
    assert _torch.gradient_count(node) == 1
    assert _torch.gradient_expected(node, 0) == ((3,), torch.float32)


@pytest.mark.parametrize("retain", [False, True])
def test_custom_functions_and_backward_passes_show(retain):
    seen = {}

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen["forward mode"] = _torch.in_forward_mode()
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            seen.update(retained=_torch.graph_is_retained(), running=_torch.backward_pass_id() >= 0)
            return gradient

    Probe.apply(torch.ones((), requires_grad=True)).backward(retain_graph=retain)
    assert seen == {"forward mode": False, "retained": retain, "running": True}
    assert _torch.in_forward_mode()


def test_transforms_show():
    seen = []
    torch.func.grad(lambda x: seen.append(_torch.is_transforming()) or x * 2)(torch.ones(()))
    assert seen == [True]
    assert not _torch.is_transforming()


def test_guards():
    class Counting(_torch.DispatchMode):
        count = 0

        @_torch.never_compiled
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **(kwargs or {}))

    x = torch.eye(2)
    with Counting() as mode:
        x + 1
        with _torch.without_dispatch_modes():
            x + 1
    assert mode.count == 1
    with torch.autocast("cpu"), _torch.without_autocast():
        assert (x @ x).dtype == torch.float32
    with torch.device("meta"), _torch.without_torch_function():
        assert torch.ones(1).is_cpu
    assert _torch.schema_of(torch.ops.aten.relu_.default).arguments[0].alias_info.is_write


def test_allocations_are_listed_in_order():
    with profiler_events.allocations() as sizes:
        first = torch.empty(1000)
        torch.empty(10)
        del first
    assert sizes == [4000, 40, -40, -4000]


def test_a_callback_runs_once_backward_has_filled_the_gradients():
    weight, seen = torch.ones(2, requires_grad=True), []
    assert not _torch.has_gradient_hooks(weight)
    weight.register_hook(lambda _: _torch.after_backward(lambda: seen.append(weight.grad.sum())))
    assert _torch.has_gradient_hooks(weight)
    weight.sum().backward()
    assert seen == [2]


def test_an_rnn_can_be_made_to_show_its_ops():
    lstm, x = nn.LSTM(4, 4), torch.ones(2, 1, 4)
    with _torch.without_fused_rnns():
        assert "Rnn" not in lstm(x)[0].grad_fn.name()
    assert torch.backends.mkldnn.enabled
