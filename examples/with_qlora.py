"""QLoRA on SmolLM2-135M with TRL's SFTTrainer, with its gradient checkpointing left on.

This needs trl, peft and bitsandbytes. SmolLM2 is by Hugging Face, under the Apache 2.0 licence.
"""

from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import datasets
import peft
import torch
import transformers
import trl

import memfit

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build():
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        NAME,
        dtype="float32",
        quantization_config=four_bits,
        device_map=torch.accelerator.current_accelerator(check_available=True) or "cpu",
    )
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    return peft.get_peft_model(model, adapters)


def train(model, budget="min", length=256, steps=3):
    """On the longest pages of the language reference that comes with Python."""
    pages = sorted(topics.values(), key=len)[-steps:]
    with TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder,
            max_steps=steps,
            max_length=length,
            per_device_train_batch_size=1,
            learning_rate=1e-3,
            logging_steps=1,
            bf16=False,
            save_strategy="no",
            report_to=[],
        )
        texts = datasets.Dataset.from_dict({"text": pages})
        trainer = trl.SFTTrainer(model, arguments, train_dataset=texts)
        if budget:
            memfit.optimize(trainer.model, budget=budget)  # or memory="8GiB"
        trainer.train()


if __name__ == "__main__":
    train(build())
