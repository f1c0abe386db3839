"""Patched models that 572a90d pickled look for their `save_pretrained` here."""

from mupkit.scaling.saving import SavePretrained

_SavePretrained = SavePretrained
