"""Checking plans against the device, since a plan rests on estimates.

    meter.py    reads the peak, from an accelerator's allocator or from a tally on the CPU
    step.py     what one call and its backward pass have taken
    checker.py  which steps are measured, and what is learnt from them

The first steps of each plan get a *close* check, which tells the call's memory from that of the
code around it. On an accelerator, every other step under a budget gets a *glance* at the allocator.
"""
