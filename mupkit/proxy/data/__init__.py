"""The built-in corpus and users' corpora, as batches of tokens."""
