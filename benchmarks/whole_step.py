"""All of torch's memory over three AdamW steps, from the weights to the optimizer's temporaries.

    python benchmarks/whole_step.py heavy     # a Llama that is mostly weights, at set limits
    python benchmarks/whole_step.py ladder    # fine-tuning distilgpt2, each rung at its least

Times are over a plain step's, and taken in turns. Run it with nothing else running. It runs on
the CPU only: on an accelerator, `memory` would count the other loops too.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import Annotated, Any

import peers
import torch
import typer
from meter import MIB, peak_bytes, steady_heap, time_ratios
from workloads import HEAVY, Workload, build, language_model

import memfit

STEPS = 3
app = typer.Typer()
Rounds = Annotated[int, typer.Option(min=0, help="Timed steps of each loop. 0 takes no times.")]
Folder = Annotated[str | None, typer.Option(help="For offloaded state. Default: a temporary one.")]


class Loop:
    def __init__(self, work: Workload, **step_options: Any) -> None:
        self.work = work
        self.call: Callable[..., Any] = work.model
        self.optimizer = torch.optim.AdamW(work.model.parameters(), lr=1e-4)
        self.weight_bytes = sum(p.nbytes for p in work.model.parameters())
        self.memory: int | None = None
        if step_options:
            memfit.optimize_step(self.optimizer, **step_options)

    def within(self, memory: int, **options: Any) -> Loop:
        self.memory = memory
        memfit.optimize(self.work.model, memory=memory, **options)
        return self

    def at_its_least(self, spare: float, **options: Any) -> Loop:
        try:
            self.within(1024, **options).step()
        except memfit.BudgetError as error:
            least = error.minimum_bytes
        return self.within(int((1 + spare) * least), **options)

    def step(self) -> None:
        self.work.step(self.call)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def peak(self) -> int:
        """Over the first steps, in which the optimizer's state appears."""
        torch.manual_seed(0)
        rise = peak_bytes(lambda: [self.step() for _ in range(STEPS)])
        return self.weight_bytes + rise

    def weights(self) -> torch.Tensor:
        return torch.cat([p.detach().flatten() for p in self.work.model.parameters()])


def print_table(makers: dict[str, Callable[[], Loop]], rounds: int) -> None:
    """The first loop is the plain one."""
    loops, rows, expected = {}, {}, None
    for name, make in makers.items():
        loop = make()
        peak, weights = loop.peak(), loop.weights()
        expected = weights if expected is None else expected
        verdict = "equal" if torch.equal(weights, expected) else "rounded differently"
        limit = f"{loop.memory / MIB:.0f}" if loop.memory else ""
        rows[name] = [name, limit, f"{peak / MIB:.0f}", f"{peak / loop.weight_bytes:.2f}", verdict]
        loops[name] = loop
    if rounds:
        steps = {name: loop.step for name, loop in loops.items()}
        for name, ratio in time_ratios(steps, rounds, warm=True).items():
            rows[name].append(f"{ratio:.2f}")
    print("| loop | `memory`, MiB | peak, MiB | over the weights | weights | time |")
    print("| --- " * 6 + "|")
    for row in rows.values():
        print(f"| {' | '.join(row)} |")


@app.command()
def heavy(name: str = "heavy-full", rounds: Rounds = 7, folder: Folder = None) -> None:
    """The limits are multiples of the weights' bytes, and suit heavy-full."""
    if name not in HEAVY:
        raise typer.BadParameter(f"{name}: choose from {', '.join(HEAVY)}")

    def loop(multiple: float | None = None, **step_options: Any) -> Loop:
        made = Loop(build(name), **step_options)
        return made.within(int(multiple * made.weight_bytes)) if multiple else made

    def checkpointed() -> Loop:
        made = loop()
        made.call = peers.block_checkpoint(made.work)
        return made

    with tempfile.TemporaryDirectory(dir=folder) as files:
        makers = {
            "plain": loop,
            "block checkpoint": checkpointed,
            "`memory`": lambda: loop(4.25),
            "`in_backward`, in the checkpoint's memory": lambda: loop(4.1, in_backward=True),
            "`in_backward`": lambda: loop(3.3, in_backward=True),
            "and `offload`": lambda: loop(1.5, in_backward=True, offload=files),
        }
        print_table(makers, rounds)


@app.command()
def ladder(
    name: str = "distilbert/distilgpt2",
    batch: int = 3,
    length: int = 512,
    spare: Annotated[
        float, typer.Option(help="The share by which a limit is above the least.")
    ] = 0.02,
    rounds: Rounds = 3,
    folder: Folder = None,
) -> None:
    """Each rung adds to the one before. The model is any causal language model on the Hub."""
    from transformers import AutoModelForCausalLM

    def loop(**step_options: Any) -> Loop:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return Loop(language_model(model, batch, length), **step_options)

    def in_tiles(**step_options: Any) -> Loop:
        return loop(**step_options).at_its_least(spare, exact=False)

    with tempfile.TemporaryDirectory(dir=folder) as files:
        makers = {
            "plain": loop,
            "`optimize`": lambda: loop().at_its_least(spare),
            "`exact=False`": in_tiles,
            "`in_backward`": lambda: in_tiles(in_backward=True),
            "`offload`": lambda: in_tiles(in_backward=True, offload=files),
        }
        print_table(makers, rounds)


if __name__ == "__main__":
    torch.set_num_threads(1)
    steady_heap()
    app()
