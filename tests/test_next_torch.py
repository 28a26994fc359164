"""A torch that has changed is refused by name, and an eager model does without Dynamo."""

import runpy
import textwrap

import pytest
import torch
from launching import python

from memfit import MemfitError, _torch
from memfit._torch import backend_flags, probes

pytestmark = pytest.mark.cpu_only("they change the torch that all devices share")


def test_a_backend_flag_that_has_been_renamed(monkeypatch):
    monkeypatch.delattr("torch._C._get_cudnn_benchmark")
    with pytest.raises(MemfitError, match="lacks the backend flag cudnn_benchmark"):
        runpy.run_path(backend_flags.__file__)


@pytest.mark.parametrize("answer", [False, True])
def test_a_mark_that_means_something_else(answer, monkeypatch):
    probes.check_marks(torch.device("cpu"))
    monkeypatch.setattr(_torch, "is_copy_on_write", lambda tensor: answer)
    with pytest.raises(MemfitError, match=r"breaks what memfit relies on .*copy-on-write"):
        probes.check_marks(torch.device("cpu"))


def test_a_write_that_copies_a_marked_tensor(monkeypatch):
    clones = []
    monkeypatch.setattr(_torch, "_lazy_clone", lambda x: clones.append(torch._lazy_clone(x)))
    with pytest.raises(MemfitError, match="copies nothing"):
        probes.check_marks(torch.device("cpu"))


def test_an_eager_model_needs_no_part_of_dynamo():
    code = """
        import torch, torch._dynamo

        del torch._C._dynamo.guards._reinterpret_tensor
        del torch._C._dynamo.eval_frame._FrameExecStrategy
        import memfit, oracle

        oracle.same_as_plain("min", oracle.tower)
        try:
            torch.compile(memfit.optimize(oracle.tower()), backend="eager")(oracle.rows())
        except Exception as error:
            print(error)
    """
    run = python("-c", textwrap.dedent(code))
    assert "needs for a model under torch.compile" in run.stdout, run.stderr
