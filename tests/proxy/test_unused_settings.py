import json

import pytest

from mupkit import MupkitError
from mupkit.engines.deepspeed_safety import refuse_unsafe
from mupkit.neox import keys
from mupkit.neox.settings import Architecture
from mupkit.proxy import unused_settings
from mupkit.proxy.config import BATCH_KEYS, RunConfig, batch_size, read_config
from tests.proxy.helpers import sweep, train, write

pytestmark = pytest.mark.usefixtures("here")


def config_of(neox, deepspeed=None, **overrides):
    write("c.yml", json.dumps({"log_interval": 1} | neox))
    write("ds.json", json.dumps(deepspeed))
    return read_config(["c.yml"], deepspeed and "ds.json", overrides)


def notes_on(*args, **overrides):
    return " ".join(
        unused_settings.in_training(config_of(*args, **overrides), bytes_are_tokens=True)
    )


def test_each_key_has_one_class():
    announced = [key for group in keys.MODEL + keys.TRAINING for key in group.defaults]
    read = {*Architecture.model_fields, *RunConfig().model_dump()}
    every = [*announced, *read, *keys.INERT, *keys.REFUSED]
    assert len(every) == len(set(every))


@pytest.mark.parametrize(
    ("key", "idle", "asking"),
    [
        ("load", None, "checkpoints"),
        ("finetune", "false", True),
        ("train_epochs", None, 3),
        ("train_impl", "normal", "dpo"),
        ("split", None, "995,4,1"),
        ("model_parallel_size", 1, 2),
        ("soft_prompt_tuning", {"enabled": False}, {"enabled": True}),
        ("bias_gelu_fusion", False, True),
        ("use_bias_in_norms", True, False),
        ("vocab_file", None, "vocab.json"),
        ("lr", None, 0.1),
        ("optimizer", {"params": {"eps": 1e-9}}, {"params": {"amsgrad": True}}),
    ],
)
def test_key_is_announced_when_it_asks_for_something(key, idle, asking):
    assert notes_on({key: idle}) == ""
    assert key in notes_on({key: asking})


def test_layer_keys_do_not_reach_the_users_own_model():
    assert "hidden_dropout" in notes_on({"hidden_dropout": 0.1}, mupkit_model="net:build")


def test_setting_that_another_outranks_is_announced():
    assert "gradient_clipping" in notes_on({"gradient_clipping": 1}, {"gradient_clipping": 2})
    assert "weight_decay" in notes_on({"weight_decay": 0.2}, optimizer="adam")
    assert notes_on({"weight_decay": 0.2, "gradient_clipping": 2}, {"gradient_clipping": 2}) == ""
    assert (
        "train_batch_size" in unused_settings.in_check(config_of({}, {"train_batch_size": 32}))[0]
    )


def test_commands_print_their_notes(capsys):
    write("c.yml", "{train_epochs: 3, lr_decay_iters: 99, seed: 5, precision: bfloat16}")
    said = train(capsys, "--config c.yml")[1]
    assert ("train_epochs" in said, "lr_decay_iters" in said, "seed" in said) == (True, True, False)
    said = sweep(capsys, "--config c.yml")[1]
    assert all(key in said for key in ("train_epochs", "lr_decay_iters", "seed", "precision"))


@pytest.mark.parametrize(
    ("neox", "deepspeed", "flag", "rows", "accumulation", "announced"),
    [
        ((), (32,), None, 32, 1, False),
        ((), (32, 4), None, 32, 4, False),
        ((), (None, 4, 3), None, 24, 3, False),
        ((), ("auto", "auto", 2), 12, 12, 2, False),
        ((None, 4), (None, None, 3), None, 24, 3, False),
        ((64,), (None, 4), None, 8, 1, True),
        ((), (32,), 4, 4, 1, True),
        ((1024, 4, 2), (), None, 1024, 2, True),
    ],
)
def test_batch_sizes_on_two_ranks(neox, deepspeed, flag, rows, accumulation, announced):
    files = (dict(zip(BATCH_KEYS, sizes, strict=False)) for sizes in (neox, deepspeed))
    batch = batch_size(config_of(*files, **({BATCH_KEYS[0]: flag} if flag else {})), replicas=2)
    assert (batch.rows, batch.accumulation, bool(batch.notes)) == (rows, accumulation, announced)


def test_deepspeeds_auto_and_unused_keys_are_announced():
    file = {"bf16": {"enabled": "auto"}, "data_efficiency": {}, "steps_per_print": 9}
    notes = notes_on({}, file)
    assert ("bf16.enabled" in notes, "data_efficiency" in notes) == (True, True)
    assert "steps_per_print" not in notes


def test_neoxs_cpu_torch_adam_decays_as_adamw():
    assert config_of({"optimizer": {"type": "cpu_torch_adam"}}).optimizer_name == "adamw"


def test_reflow_is_refused():
    with pytest.raises(MupkitError, match="reflow"):
        refuse_unsafe({"zero_optimization": {"stage": 2, "reflow": {}}}, None, False)
