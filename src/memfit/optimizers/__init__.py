"""`optimize_step`, and what the planner has to know of any optimizer.

api.py          puts a `Stepper` in the place of an optimizer's `step`
known.py        which optimizers update each parameter by itself
stepper.py      a step in chunks of parameters, each by `partial_step.py` and `placeholders.py`
in_backward.py  a step from gradient hooks
  before an update    `purpose.py`, `passes.py`, `readers.py` and `checkpoints.py` may make it wait
  after it            `freed_gradient.py`, `early_use.py`, `updated.py` and `random_draws.py`
                      refuse what would differ from the plain loop
offload.py      state that lives on the host, or in `mapped_files.py`
miniature.py    a copy of an optimizer on tiny parameters, to measure it
footprint.py    the bytes of its state and temporaries, scaled up from that copy
discovery.py    finding the optimizers that step a model

To see inputs and checkpoint regions, `in_backward` wraps those parts of autograd for as long as
such an optimizer exists. A read of an updated weight raises at once, apart from its shape, dtype,
`.grad` and `torch.equal`. A write, `.data` and `.detach()` raise in `step()`.

Under `memory` on an accelerator, a module's first call takes the state's room before it runs, since
state that is made among activations would fragment the allocator's cache. An optimizer's kernels'
workspaces are counted on the CPU only. `load_state_dict` passes one parameter's offloaded state at
a time through the device.

If a first call fits only with the user's own hooks freeing gradients, the plan counts on them.
Should they keep the gradients, `BudgetError` comes at the end of that backward pass.
"""

from memfit.optimizers.api import optimize_step, restore_step

__all__ = ["optimize_step", "restore_step"]
