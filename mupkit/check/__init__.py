"""Record -> fit -> diagnose -> report. Judges a model by what it does, never by a plan."""
