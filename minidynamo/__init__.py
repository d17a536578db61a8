"""A readable, from-scratch reimplementation of `torch.compile`."""
