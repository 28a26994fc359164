import pytest
import torch
from couplings import same_as_stored
from oracle import measured

from memfit.cli import catalog
from memfit.models import CifarResNet, DenseNet, RevNet, UnrolledLSTM


@pytest.mark.parametrize(
    ("name", "kind", "millions"),
    [
        ("cifar-resnet-32", CifarResNet, 0.46),
        ("resnet110", CifarResNet, 1.73),
        ("CifarResNet164", CifarResNet, 1.70),
        ("revnet", RevNet, 0.46),
        ("revnet-110", RevNet, 1.73),
        ("revnet164", RevNet, 1.75),
        ("densenet", DenseNet, 0.77),
        ("unrolled-lstm", UnrolledLSTM, 1.06),
    ],
)
def test_names_and_sizes(name, kind, millions):
    subject = catalog.load(name)
    assert type(subject.model) is kind
    count = sum(parameter.numel() for parameter in subject.model.parameters())
    assert count / 1e6 == pytest.approx(millions, abs=0.015)
    assert subject(torch.randn(2, *subject.usual_shape[1:])).shape == (2, 10)


@pytest.mark.parametrize("kind", [CifarResNet, RevNet])
def test_odd_sizes_and_other_channels(kind):
    assert kind(num_classes=3, in_channels=1)(torch.randn(2, 1, 13, 7)).shape == (2, 3)


def test_revnet_gives_what_stored_activations_give():
    same_as_stored(RevNet(), torch.randn(2, 3, 8, 8))


def test_revnet_takes_a_fraction_of_resnets_memory():
    def peak(model):
        step = measured(lambda: model(torch.randn(8, 3, 32, 32)).sum().backward())
        return step[1] - sum(parameter.nbytes for parameter in model.parameters())

    assert peak(RevNet(110)) < 0.2 * peak(CifarResNet(110))


def test_the_lstm_is_torchs_unrolled():
    model, fused, x = UnrolledLSTM(3, 5), torch.nn.LSTM(3, 5, 2), torch.randn(2, 4, 3)
    for ours, theirs in zip(model.cells.parameters(), fused.parameters(), strict=True):
        theirs.data = ours.data
    expected = model.classifier(fused(x.transpose(0, 1))[0][-1])
    torch.testing.assert_close(model(x), expected)
    assert torch.equal(model(x[:, None]), model(x))


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: CifarResNet(33), "such as 32"),
        (lambda: RevNet(40), "38, 110 and 164"),
        (lambda: RevNet(num_classes=0), "at least 1"),
        (lambda: UnrolledLSTM(num_layers=0), "at least 1"),
        (lambda: UnrolledLSTM()(torch.randn(2, 256)), "steps"),
    ],
)
def test_bad_arguments(make, advice):
    with pytest.raises(ValueError, match=advice):
        make()
