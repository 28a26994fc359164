import copy

import opacus
import private_training as example
import pytest
import torch
import torch.nn.functional as F
from one_by_one import close
from opacus.data_loader import DPDataLoader


@pytest.mark.filterwarnings("ignore")
def test_the_example_takes_the_steps_of_opacus_alone():
    ours, data = example.build(), example.stripes(512)
    theirs = opacus.GradSampleModule(copy.deepcopy(ours))
    torch.manual_seed(1)
    epsilon = example.train(ours, data, epochs=1, noise=1.0)

    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(theirs.parameters(), lr=0.5),
        noise_multiplier=1.0,
        max_grad_norm=example.CLIP,
        expected_batch_size=32,
    )
    torch.manual_seed(1)
    for images, labels in DPDataLoader(data, sample_rate=example.SAMPLE_RATE):
        optimizer.zero_grad()
        F.cross_entropy(theirs(images), labels).backward()
        optimizer.step()

    close(list(ours.parameters()), list(theirs.parameters()), 1e-3)
    assert 1 < epsilon < 4
    assert example.accuracy(ours, example.stripes(256)) > 0.9
