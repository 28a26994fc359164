"""The follower: planned steps at the least cost to the host.

A training loop runs the same ops at each step. The Python recorder has to find out what each op is,
which takes far longer than a small op does. So once a kind of call has a `Trace`, later calls only
confirm it, in C++, and note what differs: sizes, numbers and random states.

    memfit/csrc/     the listener, the follower and the executor of schedules
    build.py         compiles that at first use
    extension.py     loads it once, or says once why it can't
    lowering.py      a `Trace` as the tables that C++ reads
    follower.py      the Python half of a followed call, which runs the steps that need Python
    turns.py         its backward pass
    deoptimize.py    the way out

A step that is expected to need Python, such as a random or a custom op, goes there alone. A true
surprise, such as another op, means that the trace is of no more use. The call is then
*deoptimized*: it gets the state that the recorder would have reached by then, and the recorder
carries on. So the follower never has to handle a surprise. It only has to notice one.
"""
