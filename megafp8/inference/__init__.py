"""Logits and generation from a checkpoint."""
