"""Flags and layouts that make a run fit, or make it faster."""
