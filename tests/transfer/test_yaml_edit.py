import json

import pytest
import yaml

from mupkit.transfer.yaml_edit import edited

LR = ("optimizer", "params", "lr")
FLOW = """# top
{
  # the optimizer
  "optimizer": {"type": "Adam", "params": {
      "lr": 1e-4,  # peak
      "betas": [0.9, 0.95],
  }},
  "mup_grow": "heads",
  "weight-decay": 0 # no comma
}
"""
BLOCK = """optimizer:
  params:
    lr: 1e-4  # peak
    betas:
      - 0.9  # first
      - 0.95
mup_grow: heads
weight-decay: 0
"""


@pytest.mark.parametrize("text", [FLOW, BLOCK], ids=["flow", "block"])
def test_only_the_changed_values_differ(text):
    changes = {LR: 2e-5, ("optimizer", "params", "betas"): [0.8, 0.7], ("weight_decay",): 0.5}
    lines = (line for line in text.splitlines(keepends=True) if "mup_grow" not in line)
    wanted = "".join(lines).replace("1e-4", "2.0e-05").replace("0.95", "0.7").replace("0.9", "0.8")
    wanted = wanted.replace("decay: 0", "decay: 0.5").replace('decay": 0', 'decay": 0.5')
    assert edited([text], changes, ["mup_grow"]) == (wanted, True)


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 1} # c',
        '{ # c\n  "a": 1}',
        "a: 1 # c",
        "a: 1 # c\noptimizer:\n",
        "a: 1 # c\noptimizer: {}",
    ],
)
def test_a_missing_key_is_added(text):
    result, has_comments = edited([text], {LR: 0.5}, [])
    assert yaml.safe_load(result) == {"a": 1, "optimizer": {"params": {"lr": 0.5}}}
    assert has_comments and "# c" in result


@pytest.mark.parametrize(
    ("first", "second", "keeps_comments"),
    [
        (FLOW, '# paths\n{"save": "a#b", "weight_decay": 0,}', True),
        (BLOCK, "# paths\nweight_decay: 0\nsave: a#b\n", True),
        (BLOCK, '# paths\n{"save": "a#b"}', False),
        (FLOW, "# paths\nsave: a#b\n", False),
    ],
)
def test_files_merge_with_each_key_once(first, second, keeps_comments):
    result, has_comments = edited([first, second], {("weight_decay",): 0.5}, [])
    assert yaml.safe_load(result) == yaml.safe_load(first) | {"save": "a#b", "weight-decay": 0.5}
    assert "# peak" in result
    assert has_comments == ("# paths" in result) == keeps_comments


def test_an_alias_of_a_changed_value_keeps_the_old_one():
    result, has_comments = edited(["min_lr: &x 0.1  # c\nwarmup: *x"], {("min_lr",): 0.5}, [])
    assert yaml.safe_load(result) == {"min_lr": 0.5, "warmup": 0.1}
    assert not has_comments


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("others", [[], [{"a": 1}], [{"mup_fold": True}], [{"a": 1, "b": None}]])
def test_json_stays_json_and_means_the_same_to_neox(indent, others):
    files = [{"a": 1, "mup_grow": "heads"}, *others]
    changes = {LR: 1e-5, ("optimizer", "type"): "Adam", ("use_mup",): False}
    texts = [json.dumps(values, indent=indent) for values in files]
    result, _ = edited(texts, changes, ["mup_grow", "mup_fold"])
    wanted = {"a": 1, "optimizer": {"type": "Adam", "params": {"lr": 1e-5}}, "use_mup": False}
    if "b" in files[-1]:
        wanted["b"] = None
    assert json.loads(result) == yaml.safe_load(result) == wanted
