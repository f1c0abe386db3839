"""What the name of a table's column suggests."""

import re


def _names(pattern: str, name: str) -> bool:
    """Return whether a name ends in one of some words. `config.hiddenSize` ends in hidden_size."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")
    return bool(re.search(rf"(?:^|_)(?:{pattern})$", words))


def is_learning_rate(name: str) -> bool:
    return _names("lr|learning_rate|eta", name)


def is_decay(name: str) -> bool:
    return _names("weight_decay|wd", name)


def is_average(name: str) -> bool:
    """Return whether a setting may be the weight of a moving average."""
    return _names(r"\w*(beta|momentum)\w*|b_?[123]|ema|ema_decay|rho", name)


def is_factor(name: str) -> bool:
    """Return whether a setting takes fractions, even if a table has only whole values of it."""
    factors = "mult|multiplier|scale|gain|temp|temperature|alpha|std|clip|norm|factor|ratio"
    return is_learning_rate(name) or is_decay(name) or _names(factors, name)


def is_width(name: str) -> bool:
    is_inner = _names(r"(head|ffn?|mlp|expert|kv)_\w+", name)
    return _names("width|w|h|dim|d_model|hidden|hidden_size|n_embd", name) and not is_inner


def is_depth(name: str) -> bool:
    return _names("depth|layers|n_layer|num_hidden_layers", name)


def is_length(name: str) -> bool:
    """Return whether a size is one of training, and not of the model."""
    return name == "D" or _names("tokens|steps|iters|epochs|batch|batch_size|bs", name)


def is_bookkeeping(name: str) -> bool:
    """Return whether a column numbers repeats, or records how a run went."""
    repeats = "seed|rng|rep|repeat|replica|replicate|trial|run|attempt|fold|id|index|rank"
    outcomes = "loss|acc|accuracy|ppl|diverged|seconds|time|runtime|state|status"
    return _names(f"{repeats}|{outcomes}", name)
