"""A table of runs -> each size's optimum -> trends -> a verdict and a forecast. Needs no torch."""
