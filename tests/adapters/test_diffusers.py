import diffusers
import pytest
import torch
from torch.nn import functional as F

import mupkit
from tests.helpers import check_patched, check_plain, every, perturb

pytestmark = pytest.mark.filterwarnings("error::mupkit.MupkitWarning")


def unet(width):
    return diffusers.UNet2DModel(
        sample_size=4,
        in_channels=4,
        out_channels=4,
        block_out_channels=(width,),
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        norm_num_groups=8,
    )


def dit(width):
    return diffusers.DiTTransformer2DModel(
        num_attention_heads=4,
        attention_head_dim=width // 4,
        num_layers=1,
        sample_size=4,
        num_embeds_ada_norm=10,
    )


def inputs(build):
    images, steps = torch.randn(16, 4, 4, 4) + 1, torch.randint(1000, (16,))
    return (images, steps, torch.randint(10, (16,))) if build is dit else (images, steps)


def loss(model, batch):
    return F.mse_loss(model(*batch).sample, batch[0])


@pytest.mark.slow
@pytest.mark.parametrize("build", [unet, dit])
def test_model_passes_and_its_control_fails(build):
    check = {"data": [inputs(build) for _ in range(2)], "loss": loss, "steps": 2}
    report = check_patched(build, widths=[32, 64, 128, 256], seeds=3, **check)
    assert report.verdict == "pass", report
    assert check_plain(build, widths=[32, 128], seeds=1, **check).verdict == "fail"


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("build", every(2, [unet, dit]))
def test_saved_model_is_plain(build, fold, tmp_path):
    model, batch = perturb(mupkit.parametrize(build, 64, 32, fold=fold)).eval(), inputs(build)
    expected, config = model(*batch).sample, dict(model.config)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(*batch).sample, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(model(*batch).sample, expected)
    assert config.items() <= model.config.items()
