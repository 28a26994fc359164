"""`memory` and `optimize_step` under trainers that make or wrap the optimizer themselves."""

from functools import partial

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from oracle import assert_bytes, assert_identical
from stepping import layers, weight_bytes, whole_run
from torch.utils.data import DataLoader

import memfit

pytestmark = pytest.mark.cpu_only("they choose their device themselves")
DATA_SET = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
"""On the CPU, `memory` does not see it."""


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def fitted(model, multiple):
    return memfit.optimize(model, memory=int(multiple * weight_bytes(model))) if multiple else model


def with_trainer(folder, multiple, **step_options):
    config = transformers.GPT2Config(n_embd=96, n_head=2, n_layer=6, vocab_size=64, n_positions=64)
    config.use_cache, in_backward = False, step_options.get("in_backward")
    model = fitted(transformers.GPT2LMHeadModel(config), multiple)
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (12, 48))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=1 if in_backward else 2,
        max_grad_norm=0 if in_backward else 1,
        save_strategy="no",
        report_to=[],
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=texts)
    if multiple and step_options:
        memfit.optimize_step(trainer.create_optimizer(), **step_options)
    trainer.train()
    return model


def with_lightning(folder, multiple, **step_options):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.network(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return memfit.optimize_step(optimizer, **step_options) if multiple else optimizer

    module = Module()
    module.network = fitted(layers(128, 24), multiple)
    trainer = lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False)
    trainer.fit(module, DataLoader(DATA_SET, batch_size=256))
    return module.network


def with_accelerate(folder, multiple, **step_options):
    model, accelerator = fitted(layers(128, 24), multiple), Accelerator()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    if multiple:
        assert memfit.optimize_step(optimizer, **step_options) is optimizer
    for _ in range(3):
        accelerator.backward(model(torch.randn(256, 128)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize(
    ("train", "multiple", "options"),
    [
        (with_trainer, 5, {}),
        (with_trainer, 4, {"in_backward": True}),
        (with_lightning, 4.2, {"in_backward": True}),
        (with_accelerate, 2.1, {"in_backward": True, "offload": ...}),
    ],
)
@pytest.mark.filterwarnings("error:memfit")
def test_memory_holds(train, multiple, options, tmp_path):
    def run(multiple):
        given = {name: tmp_path if value is ... else value for name, value in options.items()}
        return train(tmp_path, multiple, **given).state_dict()

    expected, plain_peak = whole_run(partial(run, None))
    actual, peak = whole_run(partial(run, multiple))
    assert_identical(actual, expected)
    weights = sum(tensor.nbytes for tensor in expected.values())
    assert_bytes(peak, min(multiple * weights, 0.9 * plain_peak), "the peak")
