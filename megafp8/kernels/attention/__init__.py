"""Causal attention: its definition, its backends, and the choice among them."""
