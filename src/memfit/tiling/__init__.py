"""Deferred values: tensors that are never stored whole, and are computed a tile at a time.

In a language model the logits, their softmax and their gradient are the peak, and no recomputation
helps, since one op needs them all. But the loss needs only a few rows at once:

    logits = hidden @ head.T         deferred: it holds `hidden` and `head`, and nothing runs
    scores = logits.log_softmax(1)   deferred too, since a row needs only that row
    loss = nll_loss(scores, labels)  small, so now a *sweep* runs all three ops for each tile

Autograd builds its usual graph. In backward the gradient of a deferred value is deferred in the
same way, until a node makes something small of it. An op with no rule gets the whole tensor.

    plugin.py       where all this meets the runtime, and saves.py what autograd gets
    tiler.py        the dispatch mode that decides where a value starts to be deferred
    tensor.py       the tensor subclass
    values.py       what stands in for its storage, and the views of that
    dispatch.py     what each op does with them
    expressions.py  the ops that a deferred value consists of, and how each gives a tile
    steps.py        which of those an op becomes
    indexing.py     the expressions that move rows about, and masks.py those that take a mask
    gradient_sums.py sums of deferred gradients that no one tile suits
    foresight.py    one sweep for the gradients of a chain of layers
    boxes.py        the arithmetic of tiles
    sweep.py        the loop over tiles
    grids.py        tiles that are the same in each sweep, where rounding would show
    cross_entropy.py a quicker way to one kind of tile
    program.py      that loop as one op, which the tape records and replays like any other
    nodes.py        the hooks that keep gradients deferred, and overwrite what is dead
    region.py       what the values that stem from products of one width share
    operands.py     noticing writes to operands that no op shows
    snapshots.py    copies of operands that others might write to
"""
