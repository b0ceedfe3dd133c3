"""Makes an averaged copy of the model at step 20 and evaluates at step 50 with a larger batch, as many scripts do.

Expected: the last line under `python -m virtual_gpu`, or a line in the terminal that only steps 0 to 3 were seen.
"""

import copy

import torch

model = torch.nn.Sequential(*[torch.nn.Linear(8192, 8192, device="cuda") for _ in range(2)])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(60):
    model(torch.randn(1024, 8192, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 20:
        average = copy.deepcopy(model)
    if step == 50:
        with torch.no_grad():
            average(torch.randn(65536, 8192, device="cuda"))
print(f"peak: {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB")
