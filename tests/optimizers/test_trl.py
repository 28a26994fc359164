"""TRL's trainers replace `forward`, checkpoint each layer and run in bfloat16, all by default."""

import pytest
import torch
import transformers
from meter import peak_bytes
from oracle import assert_bytes, assert_identical, snapshot
from stepping import weight_bytes

import memfit

pytestmark = pytest.mark.cpu_only("they choose their device themselves")
trl, datasets, tokenizers = map(pytest.importorskip, ["trl", "datasets", "tokenizers"])
WORDS = 512
UNSEEN_BYTES = 2**16
"""On the CPU, `memory` does not see the trainer's own batches and statistics."""


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w1", eos_token="w2"
    )
    tokenizer.save_pretrained(path)
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=4, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return str(path)


def texts(**lengths):
    def text(length, seed):
        return " ".join(f"w{3 + (seed + 7 * i * i) % (WORDS - 3)}" for i in range(length)) + " "

    columns = {name: [text(n, n + row) for row in range(24)] for name, n in lengths.items()}
    return datasets.Dataset.from_dict(columns)


def trainer_for(kind, model, folder):
    options = {"max_steps": 3, "use_cpu": True, "report_to": [], "save_strategy": "no"}
    if kind == "sft":
        arguments = trl.SFTConfig(folder, **options)
        return trl.SFTTrainer(model, arguments, train_dataset=texts(text=48))
    if kind == "dpo":
        data = texts(prompt=12, chosen=20, rejected=16)
        return trl.DPOTrainer(model, args=trl.DPOConfig(folder, **options), train_dataset=data)

    def reward(completions, **_):
        return [float(len(each) % 5) for each in completions]

    arguments = trl.GRPOConfig(folder, max_completion_length=12, **options)
    return trl.GRPOTrainer(model, reward, args=arguments, train_dataset=texts(prompt=24))


def train(kind, folder, when=None, memory=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if when == "before":
        memfit.optimize(model, memory=memory)
    trainer = trainer_for(kind, model, folder)
    if when == "after":
        memfit.optimize(model, memory=memory)
    peak = peak_bytes(trainer.train) + weight_bytes(model)
    return peak, snapshot(dict(model.named_parameters()))


@pytest.mark.filterwarnings("error:memfit")
@pytest.mark.parametrize("when", ["before", pytest.param("after", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind", ["sft", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("dpo", "grpo"))]
)
def test_the_least_memory_holds_with_plain_weights(kind, when, folder):
    plain, expected = train(kind, folder)
    memory, found = plain // 2, None
    for _ in range(3):  # a later batch may be longer than the one that was refused
        try:
            found = train(kind, folder, when, memory)
            break
        except memfit.BudgetError as error:
            memory = error.minimum_bytes
    assert found
    assert plain // 2 < memory <= 1.5 * plain  # the backward of their loss is a guess at first
    assert_bytes(found[0], memory + UNSEEN_BYTES, "the peak")
    assert_identical(found[1], expected)
