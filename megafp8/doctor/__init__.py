"""Check a machine: the installation, the kernels and the network."""
