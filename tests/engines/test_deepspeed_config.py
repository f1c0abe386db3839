import json

import pytest

from mupkit import MupkitError
from mupkit.engines.deepspeed_config import precision_of, read_deepspeed, with_precision_sections


@pytest.mark.parametrize(
    ("config", "precision", "announced"),
    [
        ({"bfloat16": {"enabled": True}}, "bf16", False),
        ({"bf16": {"enabled": "true"}}, "bf16", False),
        ({"bf16": {"enabled": False}, "bfloat16": {"enabled": True}}, "fp32", False),
        ({"fp16": {"enabled": "auto"}}, "fp32", False),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, "bf16", True),
        ({"torch_autocast": {"enabled": False, "dtype": "bfloat16"}}, "fp32", False),
    ],
)
def test_precision_is_read_as_deepspeed_reads_it(config, precision, announced):
    sections, notes = with_precision_sections(config)
    assert (precision_of(sections), bool(notes)) == (precision, announced)


def test_file_converts_numbers_and_keeps_names(tmp_path):
    names = {"tensorboard": {"job_name": "2024"}}
    offload = {"offload_optimizer": {"device": "none"}}
    typed = {"train_batch_size": "16", "optimizer": {"params": {"lr": "1e-3"}}} | names
    (path := tmp_path / "ds.json").write_text(json.dumps(typed | {"zero_optimization": offload}))
    meant = {"train_batch_size": 16, "optimizer": {"params": {"lr": 1e-3}}} | names
    assert read_deepspeed(path) == meant | {"zero_optimization": offload}
    path.write_text('{"train_batch_size": -1}')
    with pytest.raises(MupkitError, match=r"ds\.json: train_batch_size = -1"):
        read_deepspeed(path)
