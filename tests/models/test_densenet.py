import pytest
import torch
import torchvision

from memfit.models import DenseNet


def parameter_count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_sizes_are_the_published_ones():
    assert round(parameter_count(DenseNet()) / 1e5) == 8
    assert round(parameter_count(DenseNet(40, bottleneck=False, compression=1)) / 1e5) == 10
    options = {"growth_rate": 32, "small_inputs": False, "num_classes": 1000}
    imagenet = DenseNet(block_sizes=(6, 12, 24, 16), **options)
    assert parameter_count(imagenet) == parameter_count(torchvision.models.densenet121())
    assert imagenet(torch.randn(2, 3, 64, 64)).shape == (2, 1000)


def test_dropout_acts_in_training_alone():
    model, x = DenseNet(10, dropout=0.5, in_channels=1), torch.randn(2, 1, 28, 28)
    assert not torch.equal(model(x), model(x))
    assert torch.equal(model.eval()(x), model(x))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"depth": 50}, "46 or 52"),
        ({"depth": 40, "block_sizes": (2, 2)}, "not both"),
        ({"block_sizes": ()}, "at least 1"),
        ({"growth_rate": 0}, "at least 1"),
        ({"compression": 0}, "above 0"),
        ({"dropout": 1}, "below 1"),
    ],
    ids=str,
)
def test_bad_arguments(options, advice):
    with pytest.raises(ValueError, match=advice):
        DenseNet(**options)
