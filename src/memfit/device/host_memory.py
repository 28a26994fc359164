"""How much more of the host's memory this process can get, and when it has had to."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path


def available_bytes(root: Path = Path("/")) -> int | None:
    """The tightest of the machine's, the control groups' and the process's limits, if any shows."""
    limits = [*_host(root), *_control_groups(root), *_process_limits(root)]
    return max(min(limits), 0) if limits else None


def page_faults() -> int:
    """How many fresh pages the process has touched so far, or 0 where that does not show."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _field(text: str, name: str) -> int | None:
    """The number that follows `name` at the start of a line, in bytes."""
    match = re.search(rf"^{name}:?\s+(\d+)( kB)?", text, re.MULTILINE)
    return int(match[1]) * (1024 if match[2] else 1) if match else None


def _host(root: Path) -> Iterator[int]:
    free = _field(_read(root / "proc/meminfo"), "MemAvailable")
    if free is not None:
        yield free
    elif "SC_AVPHYS_PAGES" in getattr(os, "sysconf_names", {}):
        yield os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _control_groups(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = "", ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            mount = "memory"
            files = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
        else:
            continue
        inner = Path(group.lstrip("/"))
        for level in (inner, *inner.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            limit, used = (_read(folder / name).strip() for name in files[:2])
            if limit.isdigit() and used.isdigit():
                reclaimable = _field(_read(folder / "memory.stat"), files[2]) or 0
                yield int(limit) - int(used) + reclaimable


def _process_limits(root: Path) -> Iterator[int]:
    limits, status = _read(root / "proc/self/limits"), _read(root / "proc/self/status")
    for name, usage in (("Max address space", "VmSize"), ("Max data size", "VmData")):
        limit, used = _field(limits, name), _field(status, usage)
        if limit is not None and used is not None:
            yield limit - used
