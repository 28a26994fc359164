"""What one optimized model has warned of, so that a long run says each thing once."""

from __future__ import annotations

import warnings


class Notices:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet, self._topics = quiet, set[str]()

    def is_new(self, topic: str) -> bool:
        return not (self._quiet or topic in self._topics)

    def note(self, topic: str) -> None:
        self._topics.add(topic)

    def warn(self, topic: str, message: str) -> None:
        if self.is_new(topic):
            self.note(topic)
            warnings.warn(f"memfit: {message}", stacklevel=2)
