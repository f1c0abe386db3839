"""Put muP into a training command: a plan from the evidence of its check, and a check of that."""
