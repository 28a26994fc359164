"""Names for the modules in a report."""

from __future__ import annotations

from torch import nn

from memfit.tape.call_stack import running_modules


class ModuleNames:
    """Names the module that is running, by its path from `root`. Make it as the call starts.

    A module outside `root` is named from the outermost running module that contains it.
    """

    def __init__(self, root: nn.Module | None) -> None:
        self._root = root
        self._callers = len(running_modules())
        self._names: dict[int, str] = {}
        self.modules: dict[str, nn.Module] = {}
        """All that have a name so far."""

    def __call__(self) -> str:
        name = ""
        for module in running_modules()[::-1][self._callers :]:
            name = self.name_of(module)
        return name

    def name_of(self, module: nn.Module) -> str:
        if self._root is not None and not self._names:
            self._learn(self._root, "")
        if id(module) not in self._names:
            self._learn(module, type(module).__name__)
        return self._names[id(module)]

    def _learn(self, root: nn.Module, prefix: str) -> None:
        for name, module in root.named_modules(prefix=prefix):
            self.modules.setdefault(self._names.setdefault(id(module), name), module)
