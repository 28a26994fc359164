"""Models by name, each with a random batch to run it on."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from memfit.cli import own_models
from memfit.cli.usage import UsageError
from memfit.errors import MemfitError
from memfit.utils.text import first_line, format_shape

IMAGES = (16, 3, 224, 224)
_HF_EXAMPLES = "distilbert/distilgpt2", "microsoft/resnet-18"
NAMES = (
    "densenet-bc-100, cifar-resnet-110, revnet-110 (or another depth), unrolled-lstm, a "
    "torchvision name such as resnet50, timm:NAME, hf:NAME, or file.py:factory."
)
_KINDS = f"A model is {NAMES}"


@dataclass
class Subject:
    model: nn.Module
    usual_shape: tuple[int, ...] = IMAGES
    vocabulary: int | None = None
    """For a model that takes tokens, how many kinds there are."""
    keywords: tuple[str, ...] = ()
    """The arguments that get the batch, if it is not the first positional one."""
    options: dict[str, Any] = field(default_factory=dict)

    def batch(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        if self.vocabulary:
            return torch.randint(self.vocabulary, shape, device=device)
        dtypes = (p.dtype for p in self.model.parameters() if p.is_floating_point())
        return torch.randn(shape, device=device, dtype=next(dtypes, None))

    def arguments(self, batch: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.keywords:
            return (), dict.fromkeys(self.keywords, batch) | self.options
        return (batch,), {}

    def __call__(self, batch: Tensor) -> Any:
        args, kwargs = self.arguments(batch)
        return self.model(*args, **kwargs)

    @contextmanager
    def blaming_the_shape(self, batch: Tensor) -> Iterator[None]:
        try:
            yield
        except MemfitError:
            raise
        except Exception as error:
            given, usual = format_shape(batch.shape), format_shape(self.usual_shape)
            raise UsageError(
                f"The model fails on an input of {given} ({first_line(error)}). "
                f"Give a shape that it takes, such as --input {usual}."
            ) from error


def load(name: str, classes: int | None = None) -> Subject:
    """With random weights. Given `classes`, a library's model is made a classifier of so many."""
    if name.startswith("timm:"):
        return _from_timm(name.removeprefix("timm:"), classes)
    if name.startswith("hf:"):
        return _from_transformers(name.removeprefix("hf:"), classes)
    path, _, factory = name.rpartition(":")
    if path.endswith(".py"):
        return _from_file(Path(path), factory)
    if name.endswith(".py"):
        raise UsageError(f"Name the function in {name} that makes the model, as in {name}:build.")
    if own := own_models.parse(name):
        return Subject(own.build(own.usual_shape, classes or 10), own.usual_shape)
    return _from_torchvision(name, classes)


def _extra(package: str, reason: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UsageError(f"{reason} Install it with: pip install {package}") from error


def _unknown(name: str, where: str, known: list[str]) -> UsageError:
    close = difflib.get_close_matches(name.lower(), known)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    return UsageError(f"There is no model named {name!r}{where}.{hint} {_KINDS}")


def _from_torchvision(name: str, classes: int | None) -> Subject:
    reason = f"memfit has no model named {name!r}. {_KINDS} torchvision is not installed."
    models = _extra("torchvision", reason).models
    if name.lower() not in models.list_models():
        raise _unknown(name, "", [*models.list_models(), *own_models.EXAMPLES])
    builder = models.get_model_builder(name)
    if ".detection." in builder.__module__:
        raise UsageError(
            f"{name} needs targets to train. Wrap it in a file.py:factory of your own."
        )
    options: dict[str, Any] = {"num_classes": classes} if classes else {}
    if ".segmentation." in builder.__module__:
        options["weights_backbone"] = None
    if name.lower() in ("googlenet", "inception_v3"):
        options |= {"init_weights": True, "aux_logits": not classes}
    side = 299 if name.lower() == "inception_v3" else 224
    shape = (2, 3, 16, side, side) if ".video." in builder.__module__ else (16, 3, side, side)
    return Subject(builder(**options), shape)


def _from_timm(name: str, classes: int | None) -> Subject:
    timm = _extra("timm", "timm:NAME needs timm.")
    if not timm.is_model(name):
        raise _unknown(name, " in timm", timm.list_models())
    model = timm.create_model(name, num_classes=classes)
    return Subject(model, (16, *model.pretrained_cfg.get("input_size", IMAGES[1:])))


def _from_transformers(name: str, classes: int | None) -> Subject:
    transformers = _extra("transformers", "hf:NAME needs transformers.")
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        architecture = getattr(transformers, (config.architectures or [""])[0], None)
        if classes:
            config.num_labels = classes
            architecture = transformers.AutoModelForImageClassification.from_config
        model = architecture(config) if architecture else transformers.AutoModel.from_config(config)
    except Exception as error:
        raise UsageError(
            f"The Hugging Face model {name!r} could not be loaded ({first_line(error)}). "
            f"Give a model's id or folder, such as hf:{_HF_EXAMPLES[bool(classes)]}."
        ) from error
    options = {"use_cache": False} if hasattr(config, "use_cache") else {}
    if model.main_input_name != "input_ids":
        side = getattr(config, "image_size", 224)
        shape = (16, 3, side, side) if isinstance(side, int) else IMAGES
        return Subject(model, shape, None, (model.main_input_name,), options)
    decoder = ("decoder_input_ids",) if config.is_encoder_decoder else ()
    return Subject(model, (4, 128), config.vocab_size, ("input_ids", *decoder), options)


def _from_file(path: Path, factory: str) -> Subject:
    spec = importlib.util.spec_from_file_location(f"_memfit_model_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"There is no file {path}. {_KINDS}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # as when the file is run
    try:
        spec.loader.exec_module(module)
        model = getattr(module, factory)()
    except Exception as error:
        raise UsageError(
            f"{path}:{factory} failed ({first_line(error)}). It must be a function or class in "
            "that file that takes no arguments and returns an nn.Module."
        ) from error
    if not isinstance(model, nn.Module):
        raise UsageError(f"{path}:{factory} returned {type(model).__name__}, not an nn.Module.")
    first = next((m for m in model.modules() if list(m.parameters(recurse=False))), None)
    if isinstance(first, nn.Embedding):
        return Subject(model, (4, 128), first.num_embeddings)
    return Subject(model)
