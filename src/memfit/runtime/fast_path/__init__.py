"""Planned steps at the least cost to the host: generated code, and no tape of their own.

A training loop runs the same ops at each step, so a call need only confirm that they are those of
an earlier call's tape, its *template*, and note what differs: sizes, numbers and random states.

    template.py    what is kept of the earlier call, and which calls can serve as one
    guards.py      for each op, generated code that confirms it and keeps what the plan says
    call.py        the state of one call, its saved tensors, and the end of its forward pass
    turns.py       for each stretch of backward, generated code that replays and serves
    stops.py       where a call can stop listening to ops altogether
    restore.py     the way out

Whatever is not as in the template, in forward or backward, takes the way out: the frame gets the
tape that it would have recorded by then, and the rest of the runtime carries on from there. So this
package never has to handle a surprise. It only has to notice one.
"""
