"""Each rank's peak memory in `mupkit train`, from the build to the export, on 1, 2 and 4 ranks.

`python -m benchmarks.memory`. On a CPU it is resident memory, less what the imports took. Where
there are GPUs, each rank needs one.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch

from mupkit.cli.main import main as run_command
from mupkit.engines.deepspeed import start_deepspeed

RANKS = (1, 2, 4)
ENGINES = {
    "ZeRO 3": ["--zero-stage", "3"],
    "FSDP2": ["--engine", "fsdp2"],
    "DDP": ["--engine", "ddp"],
}
CONFIG = {
    "hidden_size": 768, "num_layers": 12, "num_attention_heads": 12, "seq_length": 16,
    "train_batch_size": 4, "train_iters": 2, "eval_iters": 1, "mup_base_width": 64,
    "mup_grow": "heads", "mup_fold": True,
    # DeepSpeed's defaults would keep a model of this size gathered.
    "zero_optimization": {"sub_group_size": 10**7, "stage3_max_reuse_distance": 0},
}  # fmt: skip


def one_rank(folder: Path, flags: list[str]) -> None:
    from transformers import GPTNeoXForCausalLM  # noqa: F401

    start_deepspeed()
    imports = psutil.Process().memory_info().rss
    status = run_command(["train", "--config", "model.json", "--out", "run", *flags])
    assert status == 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - imports
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    (folder / f"peak{os.environ['RANK']}").write_text(str(peak))


def peaks(flags: list[str], ranks: int) -> list[int]:
    """In bytes, by rank."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    where = ["--master-addr", "127.0.0.1", "--master-port", "29731"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or freed tensors would stay resident
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.json").write_text(json.dumps(CONFIG))
        command = [*torchrun, *where, str(Path(__file__).resolve()), *flags]
        job = subprocess.run(
            command, cwd=folder, env=environment, timeout=900, capture_output=True, text=True
        )
        assert job.returncode == 0, job.stdout + job.stderr
        return [int(Path(folder, f"peak{rank}").read_text()) for rank in range(ranks)]


if __name__ == "__main__":
    if "RANK" in os.environ:
        one_rank(Path.cwd(), sys.argv[1:])
    else:
        most = torch.cuda.device_count() or max(RANKS)
        for name in sys.argv[1:] or ENGINES:
            for ranks in (count for count in RANKS if count <= most):
                megabytes = ", ".join(f"{p / 2**20:.0f}" for p in peaks(ENGINES[name], ranks))
                print(f"{name}, {ranks} ranks: {megabytes} MB", flush=True)
