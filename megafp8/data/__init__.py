"""Token files, the order of their samples, and each rank's microbatches."""
