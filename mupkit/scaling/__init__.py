"""Roles -> rules -> plan -> patched model, optimizer groups and export."""
