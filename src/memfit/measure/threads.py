"""Getting away from the profiler and the modes that a thread may have on."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

import torch

Result = TypeVar("Result")


def on_a_fresh_thread(work: Callable[[], Result], devices: Iterable[torch.device] = ()) -> Result:
    """With this thread's grad mode, and its autocast and streams for these devices."""
    accelerators = {device for device in devices if device.type != "cpu"}
    streams = [torch.accelerator.current_stream(device) for device in accelerators]
    kinds = {"cpu", *(device.type for device in accelerators)}
    casts = {
        kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)
    }
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def in_the_same_modes() -> Result:
        torch.get_num_threads()  # a thread takes up torch's thread count when it first asks
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), ExitStack() as stack:
            for stream in streams:
                stack.enter_context(stream)
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            return work()

    with ThreadPoolExecutor(1, "memfit") as worker:
        return worker.submit(in_the_same_modes).result()
