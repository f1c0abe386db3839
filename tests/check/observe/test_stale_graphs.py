from functools import partial

import pytest
import torch
from torch import nn

import mupkit
from mupkit.engines import Engine
from tests.helpers import causes, check_patched_in_full, check_plain_in_full
from zoo.builtin import text_batches
from zoo.plain import NanoGPT, labelled, mlp

DATA = labelled(32, 12)


def test_stale_graph_is_named_and_a_logged_one_is_not():
    cached = partial(NanoGPT, style="cached")
    for report in (check_plain_in_full(cached), mupkit.doctor(cached, 32, data=text_batches())):
        assert causes(report) == ["stale-graph"]
        assert "attn.cache" in report.findings[0].message
    assert check_patched_in_full(partial(NanoGPT, style="logged")).verdict == "pass"


class Remembers(nn.Module):
    def __init__(self, width, reads):
        super().__init__()
        self.body, self.reads, self.past = mlp(width), reads, None

    def forward(self, x):
        logits = self.body(x)
        if self.past is not None:
            self.drift = (logits.detach() - self.past.detach()[: len(x)]).abs().mean()
            if self.reads:
                logits = torch.cat([self.past, logits]) * torch.ones(len(x), 1)
        self.past = logits
        return logits


def test_cache_that_breaks_the_next_forward_pass_is_named():
    (finding,) = check_plain_in_full(partial(Remembers, reads=True), data=DATA).findings
    assert (finding.cause, finding.modules) == ("stale-graph", ("past",))


def test_other_error_is_not_blamed_on_a_graph_that_is_only_kept():
    data = [DATA[0], (DATA[1][0], DATA[1][1][:-1].float())]
    with pytest.raises(RuntimeError, match="shape"):
        check_plain_in_full(partial(Remembers, reads=False), data=data)


def test_graph_kept_from_one_micro_batch_to_the_next_is_named():
    report = check_plain_in_full(partial(NanoGPT, style="cached"), engine=Engine(accumulation=2))
    assert causes(report) == ["stale-graph"]
