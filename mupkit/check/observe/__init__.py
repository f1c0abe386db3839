"""Hooks and measurements that make a record of one run. `observer` brings them together."""
