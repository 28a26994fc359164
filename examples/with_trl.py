"""LoRA on SmolLM2-135M with TRL's SFTTrainer, which wraps the model as it is built."""

from tempfile import TemporaryDirectory

import datasets
import peft
import transformers
import trl

import memfit

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "Backward needs what forward made, so a long batch costs memory. "


def build():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))


def train(model, budget="min", checkpointing=False):
    texts = datasets.Dataset.from_dict({"text": [SENTENCE * count for count in (20, 18, 19, 12)]})
    with TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder,
            max_steps=4,
            per_device_train_batch_size=1,
            learning_rate=1e-3,
            gradient_checkpointing=checkpointing,
            bf16=False,
            save_strategy="no",
            report_to=[],
        )
        trainer = trl.SFTTrainer(model, arguments, train_dataset=texts)
        if budget:
            memfit.optimize(trainer.model, budget=budget)
        trainer.train()


if __name__ == "__main__":
    train(build())
