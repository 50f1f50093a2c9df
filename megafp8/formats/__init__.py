"""Read and write other programs' checkpoints."""
