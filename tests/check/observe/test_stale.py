from functools import partial

import mupkit
from tests.helpers import causes, check_patched, check_plain
from zoo.builtin import text_batches
from zoo.plain import NanoGPT, labelled

DATA = labelled(32, 12)


def test_stale_graph_is_named_and_a_logged_one_is_not():
    cached = partial(NanoGPT, style="cached")
    for report in (check_plain(cached), mupkit.doctor(cached, 32, data=text_batches())):
        assert causes(report) == ["stale-graph"]
        assert "attn.cache" in report.findings[0].message
    assert check_patched(partial(NanoGPT, style="logged")).verdict == "pass"
