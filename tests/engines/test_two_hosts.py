"""The launchers across two network namespaces, which reach each other by a veth pair alone."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from mupkit.cli.main import main
from tests.engines.launch import ENVIRONMENT
from tests.engines.worker import CHECK, TRAIN
from tests.helpers import distance

pytestmark = pytest.mark.slow
ADDRESSES = ("192.0.2.1", "192.0.2.2")


def ip(*args):
    subprocess.run(["ip", *args], check=True, capture_output=True, text=True, timeout=30)


@pytest.fixture
def hosts():
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    names = [f"mupkit-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as stack:
        for name in names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"no network namespace can be made: {error.stderr}")
            stack.callback(ip, "netns", "delete", name)
        peer = ["peer", "name", "wire", "netns", names[1]]
        ip("-n", names[0], "link", "add", "name", "wire", "type", "veth", *peer)
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def launch(hosts, launcher, folder, *args):
    (folder / "hostfile").write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
    own = {
        "deepspeed": ["--hostfile", folder / "hostfile", "--no_ssh", "--module"],
        "torchrun": ["--nnodes", 2, "--nproc_per_node", 1, "--module"],
    }
    environment, jobs = os.environ | ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "wire"}, []
    for node, host in enumerate(hosts):
        program = ["ip", "netns", "exec", host, Path(sys.executable).with_name(launcher)]
        where = ["--node_rank", node, "--master_addr", ADDRESSES[0], "--master_port", 29500]
        command = list(map(str, [*program, *where, *own[launcher], "mupkit", *args]))
        jobs.append(subprocess.Popen(command, env=environment, start_new_session=True))
    try:
        return [job.wait(timeout=400) for job in jobs]
    finally:
        for job in jobs:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("launcher", "flags"), [("deepspeed", ["--zero-stage", 3]), ("torchrun", ["--engine", "fsdp2"])]
)
def test_check_and_training_match_one_process(hosts, launcher, flags, tmp_path):
    for name, command in (("check", CHECK), ("train", TRAIN)):
        out = ["--out", tmp_path / name]
        assert launch(hosts, launcher, tmp_path, *command, *flags, *out) == [0, 0]
    report = json.loads((tmp_path / "check" / "report.json").read_text())
    assert (report["verdict"], report["control"]["verdict"]) == ("pass", "fail")
    assert "2 ranks" in report["settings"]["engine"]
    assert main([*TRAIN, "--out", str(tmp_path / "alone")]) == 0
    assert distance(*(torch.load(tmp_path / n / "model.pt") for n in ("train", "alone"))) < 1e-5
