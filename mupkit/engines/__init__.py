"""One training step: in this process, under DeepSpeed, or under DDP or FSDP2."""

from mupkit.engines.deepspeed import DeepSpeedEngine
from mupkit.engines.local import Engine
from mupkit.engines.torch_parallel import TorchEngine

__all__ = ["DeepSpeedEngine", "Engine", "TorchEngine"]
