"""The real step on `meta` tensors, with its memory, work and traffic counted."""
