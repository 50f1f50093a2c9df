"""Logits, generation and scores from a checkpoint."""
