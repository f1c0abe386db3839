"""Trials -> optima -> tuned settings, for any source of trials."""
