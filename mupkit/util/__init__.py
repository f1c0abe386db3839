"""General helpers. They know nothing of muP."""
