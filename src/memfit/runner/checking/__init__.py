"""Checking plans against the device, since a plan rests on estimates.

    meter.py    reads the peak, from an accelerator's allocator or from a tally on the CPU
    step.py     what one call and its backward pass have taken
    checker.py  which steps are measured, and what is learnt from them

The first steps of each plan get a *close* check, which tells the call's memory from that of the
code around it. On an accelerator, every other step under a budget gets a *glance* at the allocator.

Until a backward pass has shown it, a custom `Function`'s backward is taken to need its gradients,
and two temporaries or one and a half times those of its forward. So is that of an in-place op on a
view, and of a branch that the outputs don't lead to. A checkpoint region that stays is taken to
hold what its ops' formulas save, and its kernels are measured. A custom op that is never replayed
is taken to need no workspace. A loss outside the call is taken to need four single-precision copies
of the outputs.
"""
