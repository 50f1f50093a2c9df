"""A user's PyTorch code inside the model: the adapters that put it on the tape, and its checks at start-up."""
