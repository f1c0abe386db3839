"""Matrices that a fused kernel uses, such as one in Triton, where the trace cannot follow them."""

from dataclasses import replace

from mupkit.check.diagnose.evidence import Evidence


def assume_hidden_layers(evidence: Evidence) -> None:
    """Take each of them that grows on both sides for a hidden layer's weight.

    The check assumes no such thing, so its shares tell afterwards whether that was right.
    """
    for tensor in evidence.tensors.values():
        if not tensor.is_hidden_in_kernel:
            continue
        for width, reading in tensor.readings.items():
            uses = [replace(use, kind="matmul", fan_in=reading.shape[1]) for use in reading.uses]
            tensor.readings[width] = replace(reading, uses=tuple(uses))
