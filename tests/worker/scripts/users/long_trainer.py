"""A Trainer job too long to follow, which evaluates by generating and saves only at step 90,000."""

import torch
import transformers

config = transformers.T5Config(vocab_size=512, d_model=64, d_kv=16, d_ff=128, num_layers=1, decoder_start_token_id=0)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(2, 512, (400, 64))]
arguments = transformers.Seq2SeqTrainingArguments(
    "out",
    max_steps=100_000,
    eval_strategy="steps",
    eval_steps=90_000,
    save_steps=90_000,
    predict_with_generate=True,
    generation_max_length=8,
    fp16=True,
    gradient_accumulation_steps=2,
    report_to=[],
)
model, encodings = transformers.T5ForConditionalGeneration(config), []
encode = model.encoder.forward
model.encoder.forward = lambda **given: encodings.append(model.training) or encode(**given)


def count_generations(predictions):
    print("evaluated", len(predictions.predictions), "rows in", encodings.count(False), "real passes")
    return {}


trainer = transformers.Seq2SeqTrainer(model, arguments, None, rows, rows, compute_metrics=count_generations)
trainer.train()
