"""Hugging Face's Trainer. Any flag of TrainingArguments may follow, and accelerate's config chooses the engine."""

import torch
from common import RandomTokens, config_of
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

parser = HfArgumentParser(TrainingArguments, description=__doc__)
parser.add_argument("--model", default="llama3-1b")
parser.add_argument("--seq-len", type=int, default=2048)
parser.add_argument("--weights", default="float32", choices=["float32", "bfloat16"])
parser.set_defaults(output_dir="checkpoints", per_device_train_batch_size=1, report_to="none")
training, args = parser.parse_args_into_dataclasses()

config = config_of(args.model, use_cache=False)
model = AutoModelForCausalLM.from_config(config, torch_dtype=getattr(torch, args.weights))
samples = RandomTokens(config.vocab_size, args.seq_len)
trainer = Trainer(model, training, train_dataset=samples, eval_dataset=torch.utils.data.Subset(samples, range(2048)))
trainer.train()
trainer.save_model()
