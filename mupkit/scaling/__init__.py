"""Roles -> rules -> plan -> patched model, optimizer groups and export."""

from mupkit.scaling.pickles import restore_modules

restore_modules()
