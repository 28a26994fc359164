"""Writing a function line by line."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any


class Source:
    """Constants become default arguments, so that the layers of a model share compiled code."""

    def __init__(self, name: str, parameters: str) -> None:
        self._name, self._parameters = name, parameters
        self._lines: list[str] = []
        self._constants: list[Any] = []

    def constant(self, value: Any) -> str:
        """The name by which the code can refer to it."""
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def add(self, *lines: str) -> None:
        self._lines += lines

    def function(self, scope: dict[str, Any]) -> Callable[..., Any]:
        body = "\n    ".join(self._lines or ["pass"])
        code = _compiled(self._name, self._parameters, len(self._constants), body)
        return FunctionType(code, scope, self._name, tuple(self._constants))


@functools.lru_cache(maxsize=2048)
def _compiled(name: str, parameters: str, constants: int, body: str) -> CodeType:
    names = "".join(f", c{number}" for number in range(constants))
    text = f"def {name}({parameters}{names}):\n    {body}\n"
    # For tracebacks and `inspect.getsource`. The names come round again, which bounds the memory.
    file = f"<memfit {name} {hash(text) % 4096}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    module = compile(text, file, "exec")
    return next(each for each in module.co_consts if isinstance(each, CodeType))
