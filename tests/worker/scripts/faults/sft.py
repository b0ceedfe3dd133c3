"""My Trainer script: Llama 3.2 1B's shape, full fine-tuning. Any TrainingArguments flag may follow."""

import torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

p = HfArgumentParser(TrainingArguments)
p.add_argument("--seq", type=int, default=2048)
p.add_argument("--layers", type=int, default=16)
p.add_argument("--ragged", action="store_true", help="samples of 128 to --seq tokens, padded to a batch's longest")
p.set_defaults(output_dir="sft_out", report_to="none", per_device_train_batch_size=8)
args, mine = p.parse_args_into_dataclasses()
model = LlamaForCausalLM(
    LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=mine.layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=True,
        use_cache=False,
    )
)
g = torch.Generator().manual_seed(0)
lengths = [
    mine.seq if not mine.ragged or i % 50 == 0 else int(torch.randint(128, 512, (), generator=g)) for i in range(1024)
]
data = [{"input_ids": torch.randint(1, 128000, (n,), generator=g)} for n in lengths]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([r["input_ids"] for r in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


Trainer(model, args, train_dataset=data, eval_dataset=data[:64], data_collator=collate).train()
