"""The changes that torch, Triton and torch.compile need to run on the virtual GPU."""
