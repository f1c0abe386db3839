"""This folder goes on a script's `PYTHONPATH`, so it must hold nothing but `sitecustomize`."""
