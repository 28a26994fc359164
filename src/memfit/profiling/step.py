"""The step that a tool is asked about: a call, its loss and the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.errors import MemfitError
from memfit.inference.lean import LeanModule
from memfit.runner.runner import Runner
from memfit.training.api import check_target
from memfit.training.wrappers import runner_of
from memfit.utils.nested import differentiable_outputs, tensors_in

Loss = Callable[[Any], Tensor]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class NoLossError(MemfitError, ValueError):
    pass


def default_loss(output: Any) -> Tensor:
    """The output's `loss`, or else the sum of its floating-point tensors."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor):
        return loss.sum() if loss.numel() != 1 else loss
    tensors = list(tensors_in(output)) or differentiable_outputs(output)
    sums = [
        (torch.view_as_real(tensor) if tensor.is_complex() else tensor).sum()
        for tensor in tensors
        if tensor.is_floating_point() or tensor.is_complex()
    ]
    if not sums:
        raise NoLossError("The model returns no floating-point tensor to take a loss of.")
    return sum(sums[1:], sums[0])


class ProfiledStep:
    def __init__(self, verb: str, target: Any, args: Any, kwargs: Any, loss: Loss | None) -> None:
        check_target(target, verb)
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict of keyword arguments, not {kwargs!r:.60}.")
        if loss is not None and not callable(loss):
            raise TypeError(f"loss must be a function of the model's output, not {loss!r:.60}.")
        if isinstance(target, nn.parallel.DistributedDataParallel):
            target = target.module  # so that one rank can ask alone
        self.target: Callable[..., Any] = target
        owner = getattr(getattr(target, "__wrapped__", target), "__self__", target)
        self.root = owner if isinstance(owner, nn.Module) else None
        self.runner = runner_of(target)
        self._arguments = args if isinstance(args, tuple) else (args,), dict(kwargs or {})
        self._loss = loss
        self.lean = target if isinstance(target, LeanModule) else None
        self.has_gradients = torch.is_grad_enabled() and not self.lean

    @property
    def name(self) -> str:
        target = self.lean.model if self.lean else self.target
        return getattr(target, "__name__", type(target).__name__)

    @property
    def inputs(self) -> list[Tensor]:
        return list(tensors_in(self._arguments))

    def arguments(self) -> Arguments:
        """With the inputs cut off from the graph that made them, which backward would free."""

        @functools.cache
        def cut(tensor: Tensor) -> Tensor:
            return tensor.detach().requires_grad_().clone() if tensor.grad_fn else tensor

        if not any(tensor.grad_fn for tensor in self.inputs):
            return self._arguments
        arguments: Arguments = _torch.map_tensors(cut, self._arguments)
        return arguments

    def loss_of(self, output: Any) -> Tensor | None:
        """None if there is nothing to differentiate."""
        if not self.has_gradients or (self._loss is None and not differentiable_outputs(output)):
            return None
        loss = (self._loss or default_loss)(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            given = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.60}"
            raise NoLossError(f"loss must return a tensor of one element, and it gave {given}.")
        return loss if loss.requires_grad else None

    def run(
        self,
        arguments: Arguments,
        runner: Runner | None = None,
        announce: Callable[[str], object] = lambda phase: None,
    ) -> None:
        """`runner` takes the place of the target's own."""
        args, kwargs = arguments
        if runner:
            output = runner.run(self.target, self.root, args, kwargs)
        else:
            output = self.target(*args, **kwargs)
        announce("loss")
        loss = self.loss_of(output)
        del output
        if loss is not None:
            announce("backward")
            loss.backward()
