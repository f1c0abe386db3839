"""Run work in other processes, here or on a cluster. It knows nothing of muP, or of torch."""
