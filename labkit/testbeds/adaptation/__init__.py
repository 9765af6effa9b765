"""RASO's two small harnesses, and the optimisers that it is compared with."""
