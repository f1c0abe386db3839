"""Optimizers for a patched model: each tensor's rule, the groups, and their stored state."""
