"""`optimize_step`, and what the planner has to know of any optimizer.

api.py          puts a `Stepper` in the place of an optimizer's `step`
stepper.py      a step in chunks of parameters, each by `partial_step.py`
in_backward.py  a step from gradient hooks; `freed_gradient.py` and `readers.py` keep it safe
offload.py      state that lives on the host, or in `mapped_files.py`
miniature.py    a copy of an optimizer on tiny parameters, to learn how it behaves
footprint.py    the bytes of its state and temporaries, scaled up from that copy
discovery.py    finding the optimizers that step a model
"""

from memfit.optimizers.api import optimize_step, restore_step

__all__ = ["optimize_step", "restore_step"]
