"""The implementations that an installation can offer: our extension, cuBLASLt, PyTorch and apex."""
