import pytest
import torch

from mupkit import MupkitError
from mupkit.engines import Engine
from mupkit.engines.batches import default_loss
from zoo.plain import mlp


@pytest.mark.parametrize(
    ("options", "fused"),
    [({}, True), ({"foreach": False}, None), ({"foreach": True}, None), ({"fused": False}, False)],
)
def test_adam_is_fused_only_if_the_user_chose_no_kernel(options, fused):
    def optimizer(model):
        return torch.optim.AdamW(model.parameters(), **options)

    (group,) = Engine().start(mlp(8), optimizer, default_loss).optimizer.param_groups
    assert (group["fused"], group["foreach"]) == (fused, options.get("foreach"))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"precision": "bfloat16"}, "fp32, bf16, fp16"), ({"accumulation": 0}, "positive integer")],
)
def test_bad_option_is_refused_at_once(options, message):
    with pytest.raises(MupkitError, match=message):
        Engine(**options)
