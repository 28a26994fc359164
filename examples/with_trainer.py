"""LoRA on distilgpt2 with the transformers Trainer: varying lengths, accumulation, resuming."""

from tempfile import TemporaryDirectory

import peft
import transformers

import memfit

NAME = "distilbert/distilgpt2"
SENTENCE = "Backward needs what forward made, so a long batch costs memory. "


def build():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, use_cache=False)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


def train(model, budget="72MiB"):
    if budget:
        memfit.optimize(model, budget=budget)

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [tokenizer(SENTENCE * 8, max_length=n, truncation=True) for n in (96, 90, 81, 55)]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    with TemporaryDirectory() as folder:
        for steps, resume in ((1, False), (2, True)):
            arguments = transformers.TrainingArguments(
                folder,
                max_steps=steps,
                save_steps=1,
                per_device_train_batch_size=1,
                gradient_accumulation_steps=2,
                learning_rate=1e-3,
                report_to=[],
            )
            trainer = transformers.Trainer(model, arguments, collator, train_dataset=texts)
            trainer.train(resume_from_checkpoint=resume)


if __name__ == "__main__":
    train(build())
