"""Under a clip, a loss that is divided by the batch's count gives each sample its own."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from one_by_one import Net, assert_clips_as_loop, assert_refused, close, gradients_of, run
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint

import memfit

CLASSES = 5


def tagger():
    parts = {"a": nn.Linear(3, 6), "b": nn.Linear(6, CLASSES)}
    model = Net(lambda net, x: net.b(net.a(x).tanh()), **parts)
    model.register_buffer("weights", torch.rand(CLASSES) + 0.5)
    return model.double()


def tokens(lengths=(6, 1, 3, 2)):
    labels = torch.randint(CLASSES, (len(lengths), 6))
    is_padding = torch.arange(6) >= torch.tensor(lengths)[:, None]
    return torch.randn(len(lengths), 6, 3).double(), labels.masked_fill(is_padding, -100)


def terms(model, x, y):
    return F.cross_entropy(model(x).mT, y, reduction="none")


def total(model, x, y):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum")


def count(y):
    return (y >= 0).sum()


def penalty(model):
    return model.a.weight.square().sum()


def counted_first(model, x, y):
    number = count(y)
    return total(model, x, y) / number


def in_place(model, x, y):
    loss, number = total(model, x, y), count(y)
    loss /= number.clamp_(min=1)
    return loss


def with_an_older_view(model, x, y):
    losses, weights = terms(model, x, y), (y >= 0).double()
    flat = weights.view(-1)
    weights /= count(y)
    return losses.flatten() @ flat


def used_twice(model, x, y):
    loss = total(model, x, y)
    return loss / count(y) + loss / (y == y[:, :1]).sum() + loss / len(x)


def in_chunks(model, x, y):
    pairs = zip(model(x).flatten(0, 1).split(5), y.flatten().split(5), strict=True)
    sums = [(F.cross_entropy(u, v, reduction="sum"), count(v)) for u, v in pairs]
    return sum(each for each, _ in sums) / sum(each for _, each in sums)


def row_by_row(model, x, y):
    rows = terms(model, x, y)
    start = penalty(model) * len(x)
    return sum((row.sum() for row in rows), start) / sum(count(row) for row in y)


def weighted_by_hand(model, x, y):
    weights = model.weights[y.clamp_min(0)] * (y >= 0)
    return (terms(model, x, y) * weights).sum() / weights.sum()


def checkpointed(model, x, y, is_reentrant=False):
    def mean(logits):
        return F.cross_entropy(logits.mT, y)

    return checkpoint(mean, model(x), use_reentrant=is_reentrant)


class FusedMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, mask):
        ctx.save_for_backward(values, mask / mask.sum().double())
        return (values.square() * mask).sum() / mask.sum()

    @staticmethod
    def backward(ctx, gradient):
        values, weights = ctx.saved_tensors
        return 2 * gradient * values * weights, None


def picked_divergence(model, x, y):
    scores = model(x)[y >= 0].log_softmax(1)
    return F.kl_div(scores, x[y >= 0][:, [0, 1, 2, 0, 1]].softmax(1), reduction="batchmean")


MEANS = {
    "ignored": lambda m, x, y: F.cross_entropy(m(x).flatten(0, 1), y.flatten()),
    "ignored, in two dimensions": lambda m, x, y: F.cross_entropy(m(x).mT, y),
    "class weights": lambda m, x, y: F.cross_entropy(m(x).mT, y, m.weights),
    "smoothed": lambda m, x, y: F.cross_entropy(m(x).mT, y, label_smoothing=0.1),
    "smoothed weights": lambda m, x, y: F.cross_entropy(m(x).mT, y, m.weights, label_smoothing=0.1),
    "weighted by hand": weighted_by_hand,
    "count": lambda m, x, y: total(m, x, y) / count(y),
    "counted first": counted_first,
    "count with an epsilon": lambda m, x, y: total(m, x, y) / (count(y).double() + 1e-12),
    "count of nonzeros": lambda m, x, y: total(m, x, y) / (y + 100).count_nonzero(),
    "count of the rest": lambda m, x, y: total(m, x, y) / (y.numel() - (y < 0).sum()),
    "reciprocal": lambda m, x, y: (1 / count(y).double()) * total(m, x, y),
    "share": lambda m, x, y: terms(m, x, y).mean() / (y >= 0).double().mean(),
    "terms first": lambda m, x, y: (terms(m, x, y) / count(y)).sum(),
    "mask first": lambda m, x, y: (terms(m, x, y) * ((y >= 0).double() / count(y))).sum(),
    "mask first, in place": with_an_older_view,
    "by position": lambda m, x, y: (terms(m, x, y).sum(0) / count(y)).sum(),
    "guarded": lambda m, x, y: torch.where(count(y) > 0, total(m, x, y) / count(y), 0),
    "in place": in_place,
    "undone": lambda m, x, y: F.cross_entropy(m(x).mT, y) * count(y) / len(x),
    "used twice": used_twice,
    "two losses": lambda m, x, y: F.cross_entropy(m(x).mT, y) + m(x).square().mean() + penalty(m),
    "with a penalty": lambda m, x, y: (total(m, x, y) + len(x) * penalty(m)) / count(y),
    "with a metric": lambda m, x, y: total(m, x, y) / count(y) + x.mean() + count(y),
    "chunks": in_chunks,
    "row by row": row_by_row,
    "picked": lambda m, x, y: terms(m, x, y)[y >= 0].mean(),
    "picked logits": lambda m, x, y: F.cross_entropy(m(x)[y >= 0], y[y >= 0]),
    "picked by place": lambda m, x, y: m(x)[(y >= 0).nonzero(as_tuple=True)].sin().mean(),
    "picked errors": lambda m, x, y: F.mse_loss(m(x)[..., :3][y >= 0], x[y >= 0]),
    "picked divergence": picked_divergence,
    "picked soft labels": lambda m, x, y: F.cross_entropy(m(x)[y >= 0, :3], x[y >= 0].softmax(1)),
    "selected": lambda m, x, y: terms(m, x, y).masked_select(y >= 0).mean(),
    "own lengths": lambda m, x, y: (terms(m, x, y).sum(1) / (y >= 0).sum(1)).mean(),
    "custom function": lambda m, x, y: FusedMean.apply(m(x).sum(2), y >= 0),
    "checkpoint": checkpointed,
}


@pytest.mark.parametrize("name", MEANS)
def test_each_sample_has_its_own_count(name):
    assert_clips_as_loop(tagger(), tokens(), MEANS[name])


@pytest.mark.parametrize("lengths", [(4, 0, 2, 0), (0, 0, 3, 0), (0, 0, 0, 0)], ids=str)
@pytest.mark.parametrize("name", ["ignored", "count", "guarded", "picked", "picked logits"])
def test_a_sample_without_tokens_has_no_gradient(name, lengths):
    def own_loss(model, x, y):
        return total(model, x, y) / count(y).clamp_min(1)

    assert_clips_as_loop(tagger(), tokens(lengths), MEANS[name], own_loss)


def test_a_floor_under_the_count_is_one_samples():
    def loss(model, x, y):
        return model(x).sin().sum() / count(y).clamp(min=1)

    assert_clips_as_loop(tagger(), tokens((4, 0, 2, 0)), loss)


def test_a_mean_over_a_fixed_part_of_the_batch_keeps_its_weight():
    def loss(model, x, y):
        return (F.cross_entropy(model(x)[:2].mT, y[:2]) + terms(model, x, y)[2:].mean()) / 2

    model, inputs = tagger(), tokens((3, 3, 2, 5))
    loss(model, *inputs).backward()
    expected = gradients_of(model)
    run(model, inputs, loss=loss, clip=1e9)
    close(gradients_of(model), expected)


def test_a_reentrant_checkpoint_around_the_loss():
    def with_head(model, x, y):
        def mean(hidden):
            return F.cross_entropy(model.b(hidden).mT, y)

        return checkpoint(mean, model.a(x).tanh(), use_reentrant=True)

    model, inputs, plain = tagger(), tokens(), MEANS["ignored"]
    assert_clips_as_loop(model, inputs, lambda *each: checkpointed(*each, True), plain)
    assert_refused(model, inputs, "use_reentrant=False", loss=with_head)


def test_the_loss_keeps_its_value_and_may_be_given_a_gradient():
    model, inputs, mean = tagger(), tokens(), MEANS["count"]
    run(model, inputs, loss=mean, clip=0.5)
    expected = gradients_of(model)
    model.zero_grad()
    with memfit.per_sample(model, clip=0.5):
        loss = mean(model, *inputs)
        loss.backward(torch.ones(()).double())
    assert torch.equal(loss, mean(model, *inputs))
    close(gradients_of(model), expected)


def test_without_a_clip_the_samples_gradients_average_to_the_plain_one():
    model, inputs, mean = tagger(), tokens(), MEANS["ignored"]
    mean(model, *inputs).backward()
    expected = gradients_of(model)
    samples = run(model, inputs, "grad", loss=mean)
    close({name: each.mean(0) for name, each in samples.grad.items()}, expected)


UNCORRECTABLE = {
    "weight after the count": lambda m, x, y: ((m(x) / count(y)) @ m.b.weight).sum(),
    "bias beside the count": lambda m, x, y: m(x).sum() + m.a(x / count(y)).sum(),
    "detached": lambda m, x, y: ((m(x) / count(y)).detach() * m(x)).sum(),
    "part of a tensor": lambda m, x, y: terms(m, x, y).clone()[:, :2].div_(count(y)).sum(),
    "offset": lambda m, x, y: (terms(m, x, y) * ((y >= 0) / count(y) + 1)).sum(),
    "two counts": lambda m, x, y: (terms(m, x, y) * (y / count(y) + y / (y > 1).sum())).sum(),
}


@pytest.mark.parametrize("name", UNCORRECTABLE)
def test_counts_that_no_factor_corrects(name):
    assert_refused(tagger(), tokens(), "own count", loss=UNCORRECTABLE[name])


def test_a_mask_that_was_flattened_before_the_block():
    def loss(model, x, _):
        return (model(x).sin().sum(2).flatten() * mask).sum() / mask.sum()

    def own_loss(model, x, y):
        return model(x).sin().sum(2)[y >= 0].mean()

    inputs = tokens()
    mask = inputs[1].flatten() >= 0
    assert_clips_as_loop(tagger(), inputs, loss, own_loss)


def test_counts_from_before_the_block_or_in_another_order():
    def reordered(model, x, y):
        number, order = count(y), torch.tensor([2, 0, 3, 1])
        return total(model, x[order], y[order]) / number

    model, inputs = tagger(), tokens()
    number = count(inputs[1])
    assert_refused(model, inputs, "inside the with block", loss=lambda *each: total(*each) / number)
    assert_refused(model, inputs, "own count", loss=reordered)


SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=8, **SMALL))


def lora():
    model = get_peft_model(llama(), LoraConfig(r=2, init_lora_weights=False))
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    return model.train()


def padded():
    ids, mask = torch.randint(1, 20, (4, 6)), torch.arange(6) < torch.tensor([[6], [2], [4], [3]])
    return ids * mask, mask.long(), ids.masked_fill(~mask, -100)


LANGUAGE_MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL)).eval(),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)).eval(),
    "llama": llama,
    "lora": lora,
}


def own_loss_of(model, ids, mask, labels, **more):
    return model(input_ids=ids, attention_mask=mask, labels=labels, **more).loss


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_language_models_own_loss(name):
    assert_clips_as_loop(LANGUAGE_MODELS[name](), padded(), own_loss_of, tolerance=1e-3)


@pytest.mark.parametrize("where", ["inside", "inside, as a number", "outside", "of more batches"])
def test_num_items_in_batch(where):
    def loss(model, ids, mask, labels):
        given = {
            "inside": lambda: count(labels[:, 1:]),
            "inside, as a number": lambda: int(count(labels[:, 1:])),
            "outside": lambda: counted,
            "of more batches": lambda: 50,
        }[where]()
        return own_loss_of(model, ids, mask, labels, num_items_in_batch=given)

    inputs = padded()
    counted = count(inputs[2][:, 1:])
    assert_clips_as_loop(llama(), inputs, loss, own_loss_of, tolerance=1e-3)
