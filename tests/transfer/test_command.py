import json
import os
import re

import pytest
import yaml

import mupkit
from mupkit.cli.main import main
from mupkit.tuning.batch_rules import Exponent
from mupkit.tuning.tuned import Tuned
from tests.cli.helpers import contents
from tests.transfer.helpers import BASE, NEOX, SETTINGS, swept, transfer, write

SMALL = NEOX | {"num_layers": 1}
COMMENTED = """# my model
{
  "num-layers": 3, "hidden-size": 65536, "num-attention-heads": 4096,  # 150 billion weights
  "pos-emb": "rotary", "no-weight-tying": True,
  "optimizer": {"type": "Adam", "params": {"lr": 1.0e-4, "betas": [0.9, 0.95]}},
  "min_lr": 1.0e-5, "use_mup": true, "mup_depth_alpha": 0.5,
  "train_micro_batch_size_per_gpu": 2, "seq-length": 64, "train-iters": 8,
}
"""


@pytest.fixture
def small(tmp_path):
    return write(tmp_path / "big.yml", SMALL)


def written(result):
    assert result.status == 0, result.text
    return yaml.safe_load((result.out / "config.yml").read_text())


def row(result, name):
    return next(
        re.split(r"\s{2,}", line.strip())
        for line in result.text.splitlines()
        if line.strip().startswith(f"{name} ")
    )


def test_from_a_real_sweep_to_a_target_that_no_memory_holds(here):
    (here / "big.yml").write_bytes(COMMENTED.replace("\n", "\r\n").encode("utf-8-sig"))
    (here / "paths.yml").write_text('{\n  "save": "x", # mine\n}')
    flags = "--layers 1 --widths 16 --lrs 0.002 0.01 0.05 --steps 4 --target-width 16 --out sweep"
    assert main(["sweep", "--config", "big.yml", *flags.split()]) == 0
    result = transfer(here, None, "big.yml", "paths.yml", "--data-parallel", 16)
    setup, values = result.setup(), written(result)

    lr, wanted = setup.SETTINGS["lr"], yaml.safe_load(COMMENTED)
    assert 0.001 < lr < 0.1
    wanted["optimizer"]["params"]["lr"] = lr
    del wanted["mup_depth_alpha"]
    assert values == wanted | {"min_lr": pytest.approx(lr / 10), "use_mup": False, "save": "x"}
    text = (result.out / "config.yml").read_text()
    needs, *own = re.findall("#.*", text)
    assert "only under mup_setup.py" in needs
    assert own == ["# my model", "# 150 billion weights", "# mine"]

    plan = mupkit.Plan.load(result.out / "plan.json")
    assert (plan.width, plan.base_width, plan.depth, plan.base_depth) == (65536, 16, 3, 1)
    assert plan.folded and plan.depth_alpha == 0.5
    assert row(result, "lr")[1:] == ["0.0001", f"{lr:.6g}", f"{lr:.6g}", "carried from the sweep"]
    assert "4 times the tokens in a step and 8 times the tokens in the run" in result.warnings
    assert "proxy" not in result.warnings


def test_a_target_like_the_proxy_gets_no_warning_and_may_be_written_again(tmp_path, small):
    first = transfer(tmp_path, swept(small), small)
    assert (first.status, first.warnings) == (0, "")
    read, into = os.pipe()
    os.write(into, small.read_bytes())
    os.close(into)
    piped = transfer(tmp_path, swept(small, settings=SETTINGS | {"lr": 0.5}), f"/dev/fd/{read}")
    os.close(read)
    assert written(piped)["optimizer"]["params"]["lr"] == 0.5


@pytest.mark.parametrize("ranks", [1, 2])
def test_biases_that_each_rank_adds_are_named(tmp_path, ranks):
    path = write(
        tmp_path / "big.yml", SMALL | {"gpt_j_residual": True, "model_parallel_size": ranks}
    )
    assert ("times as strongly" in transfer(tmp_path, swept(path), path).warnings) == (ranks > 1)


def test_another_proxy_is_named_and_its_heads_and_init_are_the_base(tmp_path):
    proxy = write(tmp_path / "proxy.yml", SMALL | {"init_method": "normal", "activation": "relu"})
    changes = {"hidden_size": 96, "num_attention_heads": 3, "lr_decay_style": "cosine"}
    target = write(tmp_path / "big.yml", SMALL | changes)
    result = transfer(tmp_path, swept(proxy), target)
    for text in ("activation 'relu' against 'gelu'", "init_method 'normal' against", "'cosine'"):
        assert text in result.warnings
    setup = result.setup()
    table = setup.rule_for("embed_in.weight")
    assert table.drawn * table.init == pytest.approx(0.02 * 2 * 3, rel=0.01)
    # Heads of 8 become heads of 32, and the fused projection takes the factor's root.
    fold = setup.rule_for("attention.query_key_value.weight").fold
    assert fold**2 == pytest.approx(1.5 * (8 / 32) ** 0.5)


def test_a_sweep_in_python_says_what_it_does_not_know(tmp_path, small):
    settings = {"lr": 0.02, "betas": [0.5, 0.6], "eps": 1e-9, "mup_output_temp": 4}
    bare = write(small, {key: value for key, value in SMALL.items() if key != "optimizer"})
    result = transfer(tmp_path, Tuned(settings=settings, base_width=BASE), bare)
    params = {"lr": 0.02, "betas": [0.5, 0.6], "eps": 1e-9}
    changes = {"optimizer": {"type": "Adam", "params": params}, "comment": "needs-mup_setup.py"}
    assert json.loads((result.out / "config.yml").read_text()) == SMALL | changes
    assert "optimizer.type" in result.text
    assert result.setup().rule_for("embed_out.weight").fold == 1 / 4 / 4
    for text in ("code of your own", "--base-depth", "--base-heads", "record its batch_size"):
        assert text in result.warnings


@pytest.mark.parametrize(
    ("rule", "lr", "decay", "warning"),
    [
        (None, 0.01, 0.3, "no rule was applied"),
        ("sqrt", 0.02, 0.6, "64 times the proxy's. That change is left out"),
        ("Complete(d)P", 0.0025, 0.075, "64 times the tokens in the run, the target lies far"),
        ("fitted", 0.04, 0.3, "no exponent of lr in tokens"),
    ],
)
def test_each_rule_is_shown_and_only_the_chosen_one_is_applied(tmp_path, rule, lr, decay, warning):
    path = write(tmp_path / "big.yml", SMALL | {"train_batch_size": 16, "train_iters": 48})
    exponents = {"lr": {"batch": Exponent(value=1, error=0.1, measured=(1, 2))}}
    flags = ["--batch-rule", rule] if rule else []
    result = transfer(tmp_path, swept(path, exponents=exponents), path, *flags)
    values, options = written(result), result.setup().SETTINGS
    assert (options["lr"], options["weight_decay"]) == pytest.approx((lr, decay))
    in_config = values["optimizer"]["params"] | {"weight_decay": values["weight_decay"]}
    assert in_config == options | {"betas": [*options["betas"]]}
    shown = [row(result, name)[1] for name in ("none", "sqrt", "completedp", "fitted")]
    assert shown == ["0.01", "0.02", "0.0025", "0.04"]
    assert warning in result.warnings
    assert ("no rule was applied" in result.warnings) == (rule is None)
    assert "in a step, the target lies far" not in result.warnings


@pytest.mark.parametrize(
    ("config", "tuned", "flags", "message"),
    [
        ({"optimizer": {"type": "Lion"}}, {}, [], "the sweep has adamw, and the config has lion"),
        ({"optimizer": {"type": "lion"}}, {"proxy": {}}, [], "SGD or Muon, not lion"),
        ({}, {"proxy": {"mupkit_optimizer": "a:b"}}, [], "optimizer came from a:b"),
        ({}, {"settings": {"lr": 0.1, "dropout": 0.1}}, [], "tuned 'dropout', which"),
        ({}, {"settings": {"lr": "fast"}}, [], "lr is 'fast'"),
        ({}, {"settings": {"lr": 0.1, "beta2": 1}}, [], "beta2 is 1"),
        ({}, {}, ["--batch-rule", "fitted"], "varied neither"),
        ({}, {"steps": None}, ["--batch-rule", "completedp"], "does not record its steps"),
        ({"train_batch_size": None}, {}, ["--batch-rule", "sqrt"], "give --batch-size"),
        ({}, {}, ["--steps", "9"], "--steps is 9, but the config has 3"),
        ({}, {"proxy": {}}, ["--base-heads", "3"], "does not divide into 3 heads"),
        ({"num_layers": 2}, {}, ["--branches", "absent"], "'absent' matches nothing"),
        ({"train_micro_batch_size_per_gpu": 4}, {}, ["--batch-size", "6"], "is no multiple"),
        ({"moe_num_experts": 4}, {}, [], "mixture of experts"),
        ({}, {}, ["hf:llama"], "merges with no other"),
        ({}, {}, ["absent.yml"], "Cannot read absent.yml"),
    ],
)
def test_what_would_not_transfer_is_refused(tmp_path, small, config, tuned, flags, message):
    target = write(tmp_path / "target.yml", SMALL | config)
    result = transfer(tmp_path, swept(small, **tuned), target, *flags)
    assert result.status == 2
    assert message in result.text and "MUPKIT_DEBUG" not in result.text
    assert not result.out.exists()


@pytest.mark.parametrize("case", ["own config", "edited", "another command's"])
def test_out_loses_nothing(tmp_path, small, case):
    (out := tmp_path / "out").mkdir()
    if case == "own config":
        small = write(out / "config.yml", SMALL)
    elif case == "edited":
        assert transfer(tmp_path, swept(small), small).status == 0
        (out / "mup_setup.py").write_text("# mine")
    else:
        record = {"format": "mupkit-files", "version": 1, "checksums": {"plan.json": []}}
        (out / "mupkit_files.json").write_text(json.dumps(record))
        (out / "plan.json").write_text("{}")
    before = contents(out)
    assert transfer(tmp_path, swept(small), small).status == 2
    assert contents(out) == before


def test_a_hugging_face_config_that_changed_after_its_sweep_is_reported(here):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "intermediate_size": 128, "vocab_size": 300}
    path = write(here / "config.json", sizes | {"model_type": "llama", "num_attention_heads": 2})
    flags = "--model hf:config.json --widths 16 --lrs 0.002 0.01 0.05 --steps 2 --out sweep"
    assert main(["sweep", *flags.split()]) == 0
    same = transfer(here, None, "hf:config.json", "--batch-size", 8)
    assert same.status == 0 and "has changed" not in same.warnings
    assert "give --seq-length, --steps" in same.warnings
    write(path, sizes | {"model_type": "llama", "num_attention_heads": 4})
    changed = transfer(here, None, path, "--base-heads", 2)
    assert "has changed since the sweep" in changed.warnings
    assert row(changed, "width / heads")[1:3] == ["8", "16"]
