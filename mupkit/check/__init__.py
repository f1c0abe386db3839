"""Observe -> records -> diagnose -> render. Judges a model by what it does, never by a plan."""
