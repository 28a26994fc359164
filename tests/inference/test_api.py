import copy
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from accelerators import is_real, skip_if_simulated
from meter import peak_bytes
from oracle import device_type, forms, held_bytes, parts, same_as_no_grad
from switches import SWITCHED
from torch import nn
from workloads import UNet

import memfit
from memfit import optimize_inference

pytestmark = pytest.mark.usefixtures("free_calls")


def convnet():
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)).eval()


def images(batch=16, side=32):
    return torch.randn(batch, 3, side, side)


def as_module(function, *layers):
    class Model(nn.ModuleList):
        def forward(self, *args, **kwargs):
            return function(*self, *args, **kwargs)

    return Model(layers).eval()


def assert_estimates(estimate, plain):
    """On an accelerator it may leave out a workspace that was never measured, or a block's rest."""
    assert (0.98 if device_type() == "cpu" else 0.8) * plain <= estimate <= 1.02 * plain


def test_any_size_runs_on_the_graphs_that_suit_it(monkeypatch):
    exports, export = [], torch.export.export
    monkeypatch.setattr(
        torch.export, "export", lambda *a, **k: exports.append(1) or export(*a, **k)
    )
    model = convnet()
    lean = optimize_inference(model, images())
    for batch in (16, 7, 33):
        plain, peak = same_as_no_grad(model, lean, images(batch))
        assert peak == memfit.report(lean).planned_bytes < 0.3 * plain
    assert len(exports) == 1
    for side in (20, 24, 28):
        same_as_no_grad(model, lean, images(4, side))
    assert len(exports) == 2
    for x in (images(1), images(0), images().to(memory_format=torch.channels_last), images()[::2]):
        same_as_no_grad(model, lean, x)


def test_python_that_looks_at_sizes_and_flags():
    def forward(layer, x, scale=1, pair=None):
        y = layer(x) * scale + (len(x) % 2) + (len(x) == 1) + (len(x) > 5) + (pair is x)
        return {"y": y.squeeze(), "rest": [None, len(x), x]}

    model, x = as_module(forward, nn.Linear(4, 4)), torch.randn(4, 4)
    lean = optimize_inference(model, x)
    for batch in (4, 3, 1, 8):
        same_as_no_grad(model, lean, torch.randn(batch, 4))
    for options in ({"scale": 2}, {"pair": x}, {"pair": x.clone(), "scale": 2.5}):
        same_as_no_grad(model, lean, x, **options)


@pytest.mark.parametrize("budget", [0.5, "20%", "400KiB", "min"])
def test_a_budget_holds_at_each_size(budget):
    model = convnet()
    lean = optimize_inference(model, images(), budget=budget)
    for batch in (16, 37):
        plain, peak = same_as_no_grad(model, lean, images(batch))
        report = memfit.report(lean)
        limit = {
            0.5: plain / 2,
            "20%": plain / 5,
            "400KiB": 400 * 1024,
            "min": report.minimum_bytes,
        }
        assert 0.4 * limit[budget] < peak <= limit[budget]
        assert_estimates(report.plain_bytes, plain)


def test_a_budget_with_room_splits_nothing(monkeypatch):
    model, x = convnet(), images()
    for budget in (1.0, "1GiB", "auto"):
        lean = optimize_inference(model, x, budget=budget)
        same_as_no_grad(model, lean, x, exactly=True)
        assert not parts(lean)
    monkeypatch.setattr("memfit.inference.cases.available_bytes", lambda device: 2**19)
    assert same_as_no_grad(model, lean, x)[1] <= 2**19


def test_the_error_names_a_budget_that_works():
    model, x = convnet(), images()
    with pytest.raises(memfit.BudgetError, match="batch of 16") as refusal:
        optimize_inference(model, x, budget=1024)
    least = refusal.value.minimum_bytes
    lean = optimize_inference(model, x, budget=least)
    assert same_as_no_grad(model, lean, x)[1] <= least
    with pytest.raises(memfit.BudgetError, match="batch of 4096"):
        lean(images(4096))


def test_optimizing_stays_within_the_budget(monkeypatch):
    peaks, dry_run = [], memfit.inference.scheduler.dry_run
    monkeypatch.setattr(
        "memfit.inference.scheduler.dry_run", lambda *a: peaks.append(dry_run(*a)) or peaks[-1]
    )
    model = convnet()
    model.register_forward_pre_hook(
        lambda _, args: None if type(args[0]) is not torch.Tensor else 1 / 0
    )
    optimize_inference(model, images(64), budget="512KiB")
    del peaks[: is_real()]  # where cuBLAS takes a workspace for the thread
    assert max(peak for peak, _ in peaks) <= 512 * 1024


def test_one_large_image_runs_in_bands():
    model, x = UNet((8, 16, 32)).eval(), images(1, 128)
    lean = optimize_inference(model, x, budget=0.5 if x.is_cpu else 0.6)  # of a low estimate
    plain, peak = same_as_no_grad(model, lean, x)
    assert peak <= (0.6 if is_real() else 0.5) * plain
    assert all(part.endswith("bands") for part in parts(lean))


def test_a_model_that_mixes_samples_is_split_around_that():
    def forward(first, second, x):
        y = first(x)
        return second(y - y.mean(0))

    wide = [nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)) for _ in range(2)]
    model, x = as_module(forward, *wide), torch.randn(256, 8)
    plain, peak = same_as_no_grad(model, optimize_inference(model, x), x)
    assert peak < 0.1 * plain


@SWITCHED["cudnn tf32"]()  # which cuDNN uses at some batch sizes only
def test_unpooling_with_several_inputs_and_outputs():
    def forward(first, second, x, other, shift):
        pooled, where = F.max_pool2d(first(x), 2, return_indices=True)
        y = F.max_unpool2d(second(pooled + shift), where, 2)
        return (y * other).mean(1), where[:, 0]

    model = as_module(forward, nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 1))
    lean = optimize_inference(model, (images(), images()[:, :1], torch.randn(16, 1, 1)))
    plain, peak = same_as_no_grad(model, lean, images(9), images(9)[:, :1], torch.randn(16, 1, 1))
    assert peak < 0.3 * plain


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_torchs_fused_transformer_keeps_its_bits():
    skip_if_simulated("nested tensors")
    layer = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(8, 12, 16)
    whole, lean = (optimize_inference(model, x, budget="min", split=s) for s in (False, True))
    padding = torch.arange(12) >= torch.arange(4, 12)[:, None]
    for options in ({"src_key_padding_mask": padding}, {}):
        same_as_no_grad(model, whole, x, exactly=True, **options)
        plain, peak = same_as_no_grad(model, lean, x, **options)
    assert peak < 0.5 * plain


def test_overwriting_reuse_and_their_switches():
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(64, 64), nn.GELU()))).eval()
    x = torch.randn(8, 32, 64)
    for inplace, reuse, expected in [
        (True, True, {"new": 2, "in place": 4, "reused": 2}),
        (True, False, {"new": 4, "in place": 4}),
        (False, True, {"new": 2, "reused": 6}),
        (False, False, {"new": 8}),
    ]:
        lean = optimize_inference(model, x, inplace=inplace, reuse_buffers=reuse, split=False)
        plain, peak = same_as_no_grad(model, lean, x, exactly=True)
        assert (forms(lean), peak) == (expected, plain)
    assert held_bytes(lambda: lean(x)) == 0


def test_a_concatenation_is_filled_as_its_parts_are_made():
    model = as_module(lambda x: torch.cat([x.relu(), x * 2, x.sin(), x + 1], 1))
    x = torch.randn(64, 64)
    plain, peak = same_as_no_grad(model, optimize_inference(model, x, split=False), x, exactly=True)
    assert (plain // x.nbytes, peak // x.nbytes) == (8, 5)


def test_the_hungry_branch_runs_first():
    model = as_module(lambda x: x.repeat(1, 4) + x.repeat(1, 8).sum(1, keepdim=True))
    x = torch.randn(64, 64)
    plain, peak = same_as_no_grad(model, optimize_inference(model, x, split=False), x, exactly=True)
    assert (plain // x.nbytes, peak // x.nbytes) == (12, 8)


def test_sizes_that_depend_on_the_data_and_subgraphs():
    def forward(layer, x):
        with torch.autocast("cpu", enabled=False):
            y = layer(x).relu()
        chosen = y[y[:, 0] > 0]
        return chosen.view(chosen.shape[0], 2, 2) * 2, torch.cond(
            x.sum() > 0, torch.sin, torch.cos, (y,)
        )

    model = as_module(forward, nn.Linear(4, 4))
    lean = optimize_inference(model, torch.randn(8, 4))
    with torch.no_grad():
        for x in (torch.rand(8, 4), -torch.rand(8, 4)):
            y = model[0](x).relu()
            expected = y[y[:, 0] > 0].view(-1, 2, 2) * 2, y.sin() if x.sum() > 0 else y.cos()
            torch.testing.assert_close(lean(x), expected)
    assert memfit.report(lean).plain_bytes > 0


def test_a_buffer_that_the_model_counts_in_counts_calls_alone():
    model = as_module(lambda norm, x: norm(x) + norm.num_batches_tracked.add_(1), nn.BatchNorm1d(4))
    lean = optimize_inference(model, torch.zeros(8, 4))
    assert [lean(torch.zeros(8, 4)).mean().item() for _ in range(2)] == [1, 2]


def test_autocast_and_inference_mode():
    model, x = convnet(), images()
    lean = optimize_inference(model, x, split=False)
    for mode in (torch.autocast(device_type()), torch.inference_mode()):
        with mode:
            same_as_no_grad(model, lean, x, exactly=True)


def test_weights_stay_shared_and_the_model_untouched():
    model, x = convnet(), images()
    model.lock = threading.Lock()
    attributes = dict(vars(model))
    lean = optimize_inference(model, x)
    assert vars(model) == attributes
    assert list(map(id, lean.parameters())) == list(map(id, model.parameters()))
    first = lean(x)
    kept = first.clone()
    for assign in (False, True):
        model.load_state_dict(convnet().state_dict(), assign=assign)
        same_as_no_grad(model, lean, x)
    same_as_no_grad(model.double(), lean, x.double())
    assert torch.equal(first, kept)
    assert not first.requires_grad


def test_a_model_that_is_optimized_for_training():
    model, x = memfit.optimize(convnet()), images()
    same_as_no_grad(model, optimize_inference(model, x), x)


def test_threads_call_at_once_also_with_new_sizes():
    model = convnet()
    lean, inputs = optimize_inference(model, images()), [images(n) for n in (16, 16, 1, 5) * 6]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: (lean(x), model(x)), inputs))
    for actual, expected in results:
        torch.testing.assert_close(actual, expected)


def test_copies_and_pickles(monkeypatch):
    stored = torch.load(Path(__file__).parents[1] / "fixtures/lean_v1.pt", weights_only=False)
    assert (stored.options.budget, stored.options.inplace) == ("min", False)
    same_as_no_grad(stored.model, copy.deepcopy(stored.to(device_type())), torch.randn(8, 2))
    with monkeypatch.context() as patch:
        patch.setattr("memfit.inference.lean.PICKLE_VERSION", 2)
        data = pickle.dumps(stored)
    with pytest.raises(memfit.MemfitError, match="Upgrade memfit"):
        pickle.loads(data)


def test_profile_graph_and_batch_size():
    model, x = convnet(), images()
    lean = optimize_inference(model, x, budget="300KiB")
    plain, peak = same_as_no_grad(model, lean, x)
    found = memfit.profile(lean, x)
    assert (found.peak_bytes, found.is_optimized) == (peak, True)
    assert_estimates(found.plain.peak_bytes, plain)
    assert found.peak.module in ("model.0", "model.3", *["model.1"] * is_real())
    assert "Optimized" in found._repr_html_()

    nodes = []
    assert "model.3" in memfit.graph(lean, x, node_label=nodes.append).source
    ops = "convolution", "native_batch_norm", "cudnn_batch_norm", "relu_"
    first = [node for node in nodes if node.op in ops][:3]
    assert len({node.storage for node in first}) == (1 if x.is_cpu else 2)  # batch norm

    unsplit = optimize_inference(model, x, split=False)
    n = memfit.max_batch_size(unsplit, images, "1MiB")
    fitting, larger = images(n), images(n + 1)
    assert peak_bytes(lambda: unsplit(fitting)) <= 2**20 < peak_bytes(lambda: unsplit(larger))


def test_an_error_of_export_names_the_line():
    def forward(x):
        return x if x.sum() > 0 else -x

    line = inspect.getsourcelines(forward)[1] + 1
    with pytest.raises(
        memfit.MemfitError, match=rf"test_api.py, line {line} .*depends on a tensor's data"
    ):
        optimize_inference(as_module(forward), torch.ones(2))
    assert not torch.compiler.is_compiling()


def test_bad_input():
    model, x = convnet(), images()
    lean = optimize_inference(model, x)
    for error, text, call in [
        (ValueError, "requires a gradient", lambda: lean(x.clone().requires_grad_())),
        (
            ValueError,
            "requires a gradient",
            lambda: optimize_inference(model, x.clone().requires_grad_()),
        ),
        (TypeError, "eager nn.Module", lambda: optimize_inference(torch.relu, x)),
        (TypeError, "True or False", lambda: optimize_inference(model, x, split="no")),
        (ValueError, "neither a size", lambda: optimize_inference(model, x, budget="lots")),
        (TypeError, "dense tensors", lambda: lean(x.cpu().to_sparse())),
        (memfit.MemfitError, "runs on these arguments", lambda: lean(x[:, :2])),
    ]:
        with pytest.raises(error, match=text):
            call()
    with pytest.raises(ValueError, match=r"\.eval\(\)"):
        lean.train()(x)
    assert not model.training
    model[1].train()
    with pytest.raises(ValueError, match=r"1 \(BatchNorm2d\) is in train mode"):
        lean.eval()(x)
