"""Kernels that give other bits, and `memfit check` on batches that are quick to test.

As a script it runs the check on the simulated accelerator, first as it is and then with a fault.
"""

import contextlib
import sys
from dataclasses import replace
from unittest import mock

import torch

from memfit.cli import main
from memfit.cli.check import networks, timing
from memfit.cli.check.checks import Checks


def in_backward():
    return torch._C._current_graph_task_id() != -1


@contextlib.contextmanager
def altered(op, change, key="CPU"):
    """The kernel's result goes through `change`, which works in place."""
    original = torch.library.get_kernel(f"aten::{op}", key)

    def kernel(keys, *args, **kwargs):
        result = original.call_boxed(keys, *args, **kwargs)
        change(result)
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, kernel, key, with_keyset=True, allow_override=True)
        yield


def wrong_replay(op, key="CPU", factor=1 + 2**-7):
    """The factor is the least that changes a bfloat16."""
    return altered(op, lambda result: in_backward() and result.mul_(factor), key)


@contextlib.contextmanager
def shortened(*names):
    """With small batches, and only the checks whose names start so, if any are given."""
    small = {
        name: replace(network, shape=(max(network.shape[0] // 8, 2), *network.shape[1:]))
        for name, network in networks.NETWORKS.items()
    }
    by_name = Checks.by_name

    def chosen(checks):
        return {name: run for name, run in by_name(checks).items() if name.startswith(names or "")}

    with (
        mock.patch.dict(networks.NETWORKS, small),
        mock.patch.object(Checks, "by_name", chosen),
        mock.patch.multiple(timing, _ROUNDS=1, _LONG_ENOUGH=0.0),
    ):
        yield


def print_exit_code():
    sys.argv = ["memfit", "check", "--json"]
    try:
        main()
    except SystemExit as stop:
        print(f"exit {stop.code}")


if __name__ == "__main__":
    import simulated  # noqa: F401

    torch.set_num_threads(1)
    with shortened("conv net: replay", "conv net: least", "dropout", "codec", "time: conv"):
        print_exit_code()
    with shortened("conv net: replay", "codec: ReLU"), wrong_replay("relu_", "PrivateUse1"):
        print_exit_code()
