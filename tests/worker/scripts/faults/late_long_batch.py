"""One sample that was never truncated pads a late batch (after fms-hf-tuning 471).

shardbench device=virtual:a100-40gb env=cai-latest -- python late_long_batch.py [--fixed]
Right answer: OOM at step 151. Its logits are 4 x 32,768 tokens x 128,000 words x 4 bytes = 62.5 GiB.
--fixed truncates at 1,024, and fits: 2 GiB of logits, at most four copies of them, and 2 GiB of state.
"""

import sys

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

torch.manual_seed(0)
lengths = torch.randint(900, 1025, (800,)).tolist()
lengths[601] = 32768
limit = 1024 if "--fixed" in sys.argv else None
data = [torch.randint(128000, (length,))[:limit] for length in lengths]
loader = DataLoader(data, batch_size=4, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))

model = nn.Sequential(nn.Embedding(128000, 512), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 128000)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for tokens in loader:
    tokens = tokens.cuda()
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
