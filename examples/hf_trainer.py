"""Fine-tunes distilgpt2 with Hugging Face's Trainer. It takes the options of TrainingArguments.

torchrun --standalone --nproc-per-node 2 hf_trainer.py --output_dir checkpoints --torch_compile true --max_steps 6
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments

MODEL = "distilbert/distilgpt2"
LENGTH = 32


def main() -> None:
    (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    text = " ".join(f"{number} plus one is {number + 1}." for number in range(500))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(text, verbose=False))
    rows = [{"input_ids": row, "labels": row} for row in tokens.split(LENGTH) if len(row) == LENGTH]
    Trainer(model=AutoModelForCausalLM.from_pretrained(MODEL), args=arguments, train_dataset=rows).train()


if __name__ == "__main__":
    main()
