"""Conversations as training samples: read, rendered by a chat template, masked and packed."""
