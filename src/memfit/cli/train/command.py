"""The options of `memfit train`, and the way from them to a run."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from memfit import datasets
from memfit.cli import catalog, options, usage
from memfit.cli.train import demo_flags, memory
from memfit.cli.train.checkpoints import Folder
from memfit.cli.train.display import Display
from memfit.cli.train.learner import Learner
from memfit.cli.train.networks import Choice
from memfit.cli.train.ranks import Ranks
from memfit.cli.train.recipe import Recipe
from memfit.cli.train.run import Run
from memfit.cli.usage import UsageError


def train(
    data: Annotated[
        Path, typer.Option(help="A folder with CIFAR, SVHN, IDX files, or images by class.")
    ],
    save: Annotated[Path, typer.Option(help="The folder for last.pt, best.pt and results.csv.")],
    model: Annotated[
        str | None, typer.Option(help=catalog.NAMES, show_default=Recipe.model)
    ] = None,
    depth: Annotated[int | None, typer.Option(min=1, help="Of one of memfit's models.")] = None,
    growth_rate: Annotated[int | None, typer.Option(min=1, help="Of a DenseNet.")] = None,
    epochs: Annotated[
        int | None, typer.Option("--epochs", "--n-epochs", min=1, show_default=str(Recipe.epochs))
    ] = None,
    batch_size: Annotated[
        str | None,
        typer.Option(
            help="For each process, or max for the largest that fits.",
            show_default=str(Recipe.batch_size),
        ),
    ] = None,
    lr: Annotated[
        float | None, typer.Option(help="The highest learning rate.", show_default=str(Recipe.lr))
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, show_default=str(Recipe.seed))] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Use only so many images of each split.")
    ] = None,
    image_size: Annotated[
        int | None, typer.Option(min=1, max=2**14, help="Scale images to this side.")
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(help="A size such as 6GiB, a share such as 25%, min, auto, or off."),
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help="fp32, bf16 or fp16.", show_default=Recipe.precision)
    ] = None,
    efficient: Annotated[
        str | None, typer.Option(help="True is --budget min, and False is --budget off.")
    ] = None,
    fp16: Annotated[str | None, typer.Option(help="True is --precision fp16.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from last.pt, if there is one.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run that is in --save.")
    ] = False,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Train an image classifier. Under torchrun it trains with DDP."""
    if resume and overwrite:
        raise UsageError("--resume keeps a run and --overwrite replaces it. Give one of the two.")
    given = Recipe.checked(
        model=model,
        depth=depth,
        growth_rate=growth_rate,
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        seed=seed,
        limit=limit,
        image_size=image_size,
        budget=demo_flags.budget_of(efficient, budget),
        precision=demo_flags.precision_of(fp16, precision),
    )
    with Ranks(usage.parse_device(device)) as ranks, Folder(save) as folder:
        stored = ranks.from_first(lambda: folder.open(resume, overwrite))
        given["processes"] = ranks.count
        recipe = stored.recipe.continued(given, folder.last) if stored else Recipe.new(given)
        choice = Choice.of(recipe)
        with Display(is_silent=not ranks.is_first, prints_lines=not as_json) as display:
            display.announce(f"reading {data}")
            dataset = datasets.read(data, choice.side, recipe.limit, output=save)
            learner = Learner(choice, dataset, recipe, ranks)
            if stored:
                learner.load(stored, folder.last)
            display.announce("planning the first step")
            recipe = replace(recipe, batch_size=memory.fit(learner, recipe))
            run = Run(learner, recipe, folder, display, stored)
            run.finish(replaces=overwrite)
        if as_json and ranks.is_first:
            print(json.dumps(run.summary(), indent=2))
