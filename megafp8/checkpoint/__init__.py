"""Our own checkpoint store, a run's history, and the interface through which any format is read."""
