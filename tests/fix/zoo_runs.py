import torch
from tests.fix import decoder
from zoo import script


def train_zoo(case, architecture, width, seed):
    torch.manual_seed(seed)
    script.train(*script.set_up(case, architecture, width), ("clipping",))


def train_hf(family, settings, width, seed):
    from tests.helpers import hf
    from mupkit.engines.batches import default_loss
    from zoo.builtin import text_batches

    torch.manual_seed(seed)
    model = hf(family, **settings)(width)
    o = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for b in text_batches() * 2:
        o.zero_grad()
        default_loss(model, b).backward()
        o.step()
