"""`per_sample`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import nn

from memfit import _torch
from memfit.runner.checking.checker import outside_budgets
from memfit.samples.errors import SampleError
from memfit.samples.mode import PerSampleMode
from memfit.samples.options import SampleOptions
from memfit.samples.results import Samples


def per_sample(
    model: nn.Module,
    *wanted: str,
    reduction: str = "mean",
    subsample: Iterable[int] | None = None,
    batch_dim: int = 0,
    clip: float | None = None,
    budget: int | float | str | None = None,
    method: str = "auto",
) -> AbstractContextManager[Samples]:
    """Per-sample gradients from the one forward and backward pass in a `with` block.

    Args:
        wanted: Any of "grad", "norm", "second_moment" and "variance".
        reduction: Whether the loss is the "mean" or the "sum" of the samples' losses.
        subsample: The indices of the samples that the results cover.
        batch_dim: Where the model's first tensor argument has its samples.
        clip: `.grad` gets the reduction of the samples' gradients, each clipped to this norm.
        budget: The most that the temporaries of this work may take at any moment.
        method: For convolutions: "fast" unfolds, "lean" runs a grouped one, "auto" chooses.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"per_sample takes an nn.Module, not {type(model).__name__}.")
    options = SampleOptions.checked(wanted, reduction, subsample, batch_dim, clip, budget, method)
    return _block(model, options)


@contextmanager
def _block(model: nn.Module, options: SampleOptions) -> Iterator[Samples]:
    parameters = _trainable(model)
    names = {id(parameter): name for name, parameter in parameters.items()}
    every = model.named_parameters(remove_duplicate=False)
    aliases = {name: names[id(each)] for name, each in every if id(each) in names}
    samples = Samples(options.wanted, aliases)
    with PerSampleMode(model, parameters, options, samples._fill).running(), outside_budgets():
        yield samples
    if samples._results is None:
        raise SampleError(
            "No backward pass reached the model's parameters. Call the model, and then backward() "
            "on the loss, inside the with block."
        )


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
    if not parameters:
        raise SampleError("The model has no parameter that requires a gradient. Unfreeze one.")
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise SampleError(f"{name} has no shape yet. Run the model once before per_sample.")
        if not _torch.is_ordinary(parameter):
            raise SampleError(
                f"{name} is sharded, sparse or of a tensor subclass, which per_sample can't "
                "follow. Freeze it, or use DistributedDataParallel in place of sharding."
            )
    return parameters
