"""A mixture of experts: one layer, made of a router, a dispatcher and two grouped linear layers."""
