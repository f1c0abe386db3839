"""The built-in model and text, at the sizes that the zoo uses."""

import functools

from mupkit.neox.config import DEFAULT_MODEL
from mupkit.neox.resize import NeoXBuilder
from mupkit.neox.settings import Architecture
from mupkit.proxy.data.corpus import load_corpus

WIDTHS = [32, 64, 128, 256]


@functools.cache
def text_batches(rows=4, length=32):
    corpus = load_corpus(None)
    windows = [corpus.windows(rows, length, 256, index) for index in range(4)]
    return [(w[:, :-1].contiguous(), w[:, 1:].contiguous()) for w in windows]


def neox(head_size=None, **settings):
    config = Architecture(**DEFAULT_MODEL | settings)
    return NeoXBuilder(config, heads=None if head_size else 4, head_size=head_size)
