"""The one piece of logic that turns a plan into the events of a backward pass.

Before each node runs, whatever it needs and is not at hand gets rebuilt, by replaying the missing
ancestors in their forward order. A rebuilt value is either dropped again or held on, as the plan's
`drops` say. Everything is freed at its last use, and an in-place op takes over its input's storage
when that is the last use. For a chain of values 0 -> 1 -> 2, of which only 0 is kept:

    a node needs    no drops                           drops={1: 1}
    2               replay 1, replay 2, run, free 2    replay 1, replay 2, free 1, run, free 2
    1               run, free 1                        replay 1, run, free 1
    0               run, free 0                        run, free 0

A first call has no plan during its forward pass, and so keeps only what it must. It *refills* the
plan before the first node: one sweep of replays rebuilds what the plan would have kept.

`trace` writes the events down. The search adds up their bytes and seconds, and the runtime carries
them out as `Action`s, so the two can't drift apart.
"""

from __future__ import annotations

from memfit.plan.tables import ABSENT, AWAY, CODE, COPY, NO_PRODUCER, WHOLE, Array, Scratch, Tables
from memfit.utils._numba import compiled, compiled_helper

APPROACH, REPLAY, ENCODE, DECODE, DECODE_FOR_NODE, RUN, SEND, FETCH = range(8)
"""Kinds of event.

APPROACH is the gap before a node, in which autograd adds up gradients. REPLAY runs a forward op and
RUN a backward node. DECODE turns an exact code back into its value. DECODE_FOR_NODE decodes an
inexact one, for the next RUN alone: no replay may read it.

To the schedule the host's copy of a value is an exact code that takes no bytes. SEND is its ENCODE.
FETCH starts a copy ahead of the event that waits for it, and is put in later: see `transfers`.
"""
IMPOSSIBLE, TOO_LONG = -1, -2
"""What `trace` returns for a count if a value that must be saved is missing, or out of room."""


@compiled_helper
def _append(events: Array, count: int, kind: int, subject: int, extra: int) -> None:
    event = events[count]
    event.kind, event.subject, event.extra, event.gained, event.lost = kind, subject, extra, 0, 0


@compiled
def trace(
    tables: Tables,
    scratch: Scratch,
    forms: Array,
    drops: Array,
    order: Array,
    lasting: Array,
    refill: Array,
) -> tuple[int, int, float]:
    """Fill `scratch.events` and `scratch.frees`; return their counts and the seconds added.

    `forms` is what is at hand at the start, `order` the nodes that run, and `lasting` flags the
    values at hand that must not be freed. `refill` is empty, or gives for each value a form to
    bring it into before the first node. A free of the form ABSENT is a result that a replay makes
    besides the ones wanted, and that is discarded.
    """
    values, ops, nodes, edges = tables.values, tables.ops, tables.nodes, tables.edges
    states, events, frees = scratch.states, scratch.events, scratch.frees
    marks, queue, temporaries = scratch.marks, scratch.queue, scratch.temporaries
    for v in range(len(values)):
        state = states[v]
        state.born = 0 if forms[v] == WHOLE else -1
        state.is_away = forms[v] == AWAY
        state.exact = state.is_away or values[v].exact
        state.code_born = 0 if forms[v] == CODE or state.is_away else -1
        state.last, state.code_last, state.overwritten, state.builds = 0, 0, -1, 0
        state.replayed = 0
    for index in range(len(marks)):
        marks[index] = -2  # no `turn` has queued this op
    count, freed, seconds = 0, 0, 0.0
    has_writers = False
    room = min(len(events), len(frees) - 2 * len(values))

    # One turn for each node. Turn -1 is the refill, which replays ops and runs no node.
    for turn in range(-1 if len(refill) else 0, len(order)):
        refilling = turn < 0
        node = nodes[order[max(turn, 0)]]
        if max(count, freed) + node.end - node.needs + 2 >= room:
            return TOO_LONG, 0, 0.0
        # After a refill, the first node's gradients have arrived already.
        arriving = node.waiting if len(refill) and turn == 0 else node.approach
        _append(events, count, APPROACH, -1, arriving)
        count += 1

        # Gather the ops to replay, the latest first: the producers of what the node lacks, then
        # of what those lack. `queue[:visited]` have had their inputs looked at; the rest wait.
        queued, visited, dropped = 0, 0, 0
        position, end = (0, len(values)) if refilling else (node.needs, node.end)
        for_node, cursor = True, len(marks) - 1
        while True:
            for edge in range(position, end):
                v = edge if refilling and for_node else edges[edge]
                state = states[v]
                if state.born >= 0 or (refilling and for_node and refill[v] == ABSENT):
                    continue
                # Any code serves a node, but only an exact one serves a replay.
                if state.code_born >= 0 and (for_node or state.exact):
                    continue
                producer = values[v].producer
                if producer == NO_PRODUCER:
                    return IMPOSSIBLE, 0, 0.0
                if refilling:
                    marks[producer] = turn
                elif marks[producer] != turn:
                    marks[producer] = turn
                    place = queued
                    while place > visited and queue[place - 1] < producer:
                        queue[place] = queue[place - 1]
                        place -= 1
                    queue[place] = producer
                    queued += 1
            # A refill gathers most ops, and sorting each into the queue would take quadratic time.
            while refilling and cursor >= 0 and visited == queued:
                if marks[cursor] == turn:
                    queue[queued] = cursor
                    queued += 1
                cursor -= 1
            if visited == queued:
                break
            position, end = ops[queue[visited]].inputs, ops[queue[visited]].overwrites
            for_node = False
            visited += 1

        # Replay them, and last of all run the node. Both first decode what they read.
        lent = 0
        for place in range(queued - 1, -1 if refilling else -2, -1):
            running = place < 0
            op = ops[queue[max(place, 0)] if queued else 0]
            position, end = (node.needs, node.end) if running else (op.inputs, op.overwrites)
            if max(count, freed + dropped) + end - position + op.end - op.outputs + 2 >= room:
                return TOO_LONG, 0, 0.0
            for edge in range(position, end):
                v = edges[edge]
                state, value = states[v], values[v]
                for_node_only = running and state.code_born >= 0 and not state.exact
                if state.born >= 0 and not for_node_only:
                    continue
                kind = DECODE_FOR_NODE if for_node_only else DECODE
                workspace = 0 if state.is_away else value.code_workspace
                _append(events, count, kind, v, node.waiting + workspace)
                seconds += value.sending_seconds if state.is_away else value.decode_seconds
                state.code_last = count
                if for_node_only:
                    events[count].gained += value.bytes
                    lent += value.bytes
                else:
                    state.born, state.last = count, count
                    state.builds += 0 if refilling else 1
                    if refilling or state.builds <= drops[v]:
                        temporaries[dropped] = v
                        dropped += 1
                count += 1
            for edge in range(position, end):
                state = states[edges[edge]]
                if not (running and state.code_born >= 0 and not state.exact):
                    state.last = count
                if not running:
                    state.replayed = count
            if running:
                has_writers |= node.may_write
                _append(events, count, RUN, order[turn], node.running)
                events[count].lost += lent
                if node.overwrites >= 0:
                    states[node.overwrites].overwritten = count
                count += 1
                continue

            replayed = count
            _append(events, count, REPLAY, queue[place], node.waiting + op.workspace)
            seconds += op.seconds
            count += 1
            for edge in range(op.overwrites, op.outputs):
                states[edges[edge]].overwritten = replayed
            for edge in range(op.outputs, op.end):
                v = edges[edge]
                state = states[v]
                if state.born >= 0:  # at hand already, so this copy is discarded
                    events[replayed].extra += values[v].bytes
                    frees[freed].event, frees[freed].value, frees[freed].form = replayed, v, ABSENT
                    freed += 1
                    continue
                state.born, state.last = replayed, replayed
                state.builds += 0 if refilling else 1
                # Is it dropped at the end of this turn, or held to its last use?
                if refill[v] != WHOLE if refilling else state.builds <= drops[v]:
                    temporaries[dropped] = v
                    dropped += 1
                if refilling and (refill[v] == CODE or refill[v] == AWAY) and state.code_born < 0:
                    if refill[v] == AWAY:
                        _append(events, count, SEND, v, node.waiting)
                        state.is_away, state.exact = True, True
                    else:
                        _append(events, count, ENCODE, v, node.waiting + values[v].code_workspace)
                    state.last, state.code_born, state.code_last = count, count, count
                    count += 1

        for index in range(dropped):
            freed = _free_whole(values, states, events, frees, freed, temporaries[index])

    # A node that may overwrite a value must not get the storage from which a later replay reads it.
    for index in range(count if has_writers else 0):
        event = events[index]
        if event.kind != RUN or not nodes[event.subject].may_write:
            continue
        for edge in range(nodes[event.subject].needs, nodes[event.subject].end):
            v = edges[edge]
            if 0 <= states[v].born <= index < states[v].replayed:
                if freed + 1 >= room:
                    return TOO_LONG, 0, 0.0
                event.extra += values[v].bytes
                frees[freed].event, frees[freed].value, frees[freed].form = index, v, COPY
                freed += 1

    # Only now is each last use known, so book what is still at hand.
    for v in range(len(values)):
        state = states[v]
        state.used = state.code_last > 0 or (state.born == 0 and state.last > 0)
        code_bytes = 0 if state.is_away else values[v].code_bytes
        if lasting[v] and forms[v] != ABSENT:
            events[0].gained += values[v].bytes if forms[v] == WHOLE else code_bytes
            state.born = -1 if forms[v] == WHOLE else state.born
            state.code_born = -1
        # What a plan keeps in vain is not counted: the plan is trimmed before it is followed.
        if state.born > 0 or (state.born == 0 and (state.used or values[v].forced)):
            freed = _free_whole(values, states, events, frees, freed, v)
        if state.code_born > 0 or (state.code_born == 0 and (state.used or values[v].forced)):
            events[state.code_born].gained += code_bytes
            events[state.code_last].lost += code_bytes
            frees[freed].event, frees[freed].value, frees[freed].form = state.code_last, v, CODE
            freed += 1
    return count, freed, seconds


@compiled_helper
def _free_whole(
    values: Array, states: Array, events: Array, frees: Array, freed: int, v: int
) -> int:
    """Book a whole value's bytes from the event that made it to the last one that read it."""
    state = states[v]
    size = 0 if state.is_shared else values[v].bytes
    events[state.born].gained += size
    events[state.last].lost += size
    if state.overwritten == state.last:  # an in-place op or node reuses the storage for its result
        events[state.last].extra -= size
    frees[freed].event, frees[freed].value, frees[freed].form = state.last, v, WHOLE
    state.born = -1
    return freed + 1
