"""One message for a model that can't be traced, in place of all that torch prints."""

from __future__ import annotations

import contextlib
import io
import logging
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from memfit.errors import MemfitError
from memfit.utils.text import first_line

_OWN_FOLDERS = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])


class ExportError(MemfitError):
    pass


@contextlib.contextmanager
def without_logged_errors() -> Iterator[None]:
    """torch logs a traceback for a fake op that fails, also where the failure is then handled."""
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno < logging.WARNING

    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith("torch.")]
    with contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, names):
            logger.addFilter(is_shown)
            undo.callback(logger.removeFilter, is_shown)
        yield


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """On failure export prints the graph so far, which buries the message."""
    with without_logged_errors(), contextlib.redirect_stderr(io.StringIO()):
        yield


def explained(model: nn.Module, error: BaseException) -> ExportError:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if f.line and not f.filename.startswith(_OWN_FOLDERS)]
    theirs = [f for f in theirs if not f.filename.endswith("contextlib.py")]
    where = f"{theirs[-1].filename}, line {theirs[-1].lineno} ({theirs[-1].line})" if theirs else ""
    start = f"torch.export can't trace {type(model).__name__}{' at ' * bool(where)}{where}"
    cause = first_line(error)
    if _is_about_a_cache(model, cause + where):
        return ExportError(
            f"{start}: it takes or returns a cache of keys and values. Pass use_cache=False and no "
            'past_key_values, in the example (kwargs={"use_cache": False}) and in each call, or '
            "set model.config.use_cache = False."
        )
    if isinstance(error, MemfitError):
        return ExportError(f"{start}. {error}" if where else str(error))
    way_out = "Check that the model runs on these arguments, and that it returns only tensors"
    if "DataDependent" in type(error).__name__:
        cause = f"Python's control flow depends on a tensor's data ({cause:.120})"
        way_out = "Use torch.where or torch.cond there"
    return ExportError(
        f"{start}: {cause}. {way_out}, or optimize the submodules that can be traced one by one."
    )


def _is_about_a_cache(model: nn.Module, text: str) -> bool:
    """Hugging Face's decoders make one unless they are told not to."""
    configs = (getattr(module, "config", None) for module in model.modules())
    is_named = any(word in text for word in ("Cache", "cache_utils", "past_key_values"))
    return is_named and any(hasattr(config, "use_cache") for config in configs)
