"""All that differs between devices. No other part of memfit names a device type.

Any accelerator gets the `Backend` of `backends.py`, which asks `torch.accelerator` and the device's
own module. For traits of its own, subclass that and list it in `BACKENDS`. Then run `memfit check`
and `pytest --device TYPE`.

    to get                                do
    dropout replayed and not saved        override `default_generator`, unless its module has
                                          `default_generators`
    workspaces measured                   extend `gauge.py`, unless `memory_stats` has
                                          `allocated_bytes`
    budgets that match its allocator      set `block_bytes` and `unsplit_bytes`
    replays under its backend flags       list them in `_torch/backend_flags.py`
    stateful or racing kernels left be    list them in `ops/kinds.py`
    quick masks                           add kernels to `rules/bits.py`

What memfit does on an accelerator that a user may come across:

- Where a plain step would take over half of what is free, it empties the allocator's cache before
  the first steps of each plan and before the optimizer's first step, and then caches one large
  segment. It tries out each backward kernel's allocations just before they are made, since an error
  inside autograd's engine can't be recovered from.
- After a measurement, the peak statistic is raised to its old value by holding cached blocks for a
  moment. Where the cache is too small for that, the statistic is left alone. CUDA's kernels are
  then measured by the profiler, and other devices' workspaces are overestimated. `cudaMallocAsync`
  shows nothing but its peak, so that is always reset, and put back as far as the cache allows.
- A kernel that rejects its data ends a CUDA context. So made-up whole numbers go only to ops that
  are known to accept them.
- Masks are used once a trial has shown that the device's kernels treat limits and NaN as they do.
  The Triton codecs check themselves against torch's ops at first use, and give way if they differ.
- An op is replayed on the stream that it ran on. memfit never causes cuDNN's dropout state to be
  seeded again.
"""

from memfit.device.backends import HOST, META, Backend, allocated_bytes, available_bytes, backend_of

__all__ = ["HOST", "META", "Backend", "allocated_bytes", "available_bytes", "backend_of"]
