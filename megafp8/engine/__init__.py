"""One rank's training step."""

from megafp8.engine.step import Engine, Outcome

__all__ = ["Engine", "Outcome"]
