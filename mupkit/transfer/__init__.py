"""Tune narrow, train wide: training runs and sweeps."""
