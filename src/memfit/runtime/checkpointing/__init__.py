"""Planning through `torch.utils.checkpoint`.

Most tools switch checkpointing on, and a region that saves nothing leaves nothing to plan. So its
function simply runs, as if there were no region, and what it saves is planned like all else.

    entry.py       which regions are seen through, and running them
    effects.py     why its second run would have changed a result, or is the better way
    hand_back.py   making it a real region after all, when its first run has shown that
"""
