"""Turn parsed flags into what `mupkit.proxy` takes."""

from argparse import Namespace

from mupkit.proxy.config import RunConfig, read_config
from mupkit.proxy.engine import EngineOptions
from mupkit.proxy.own_code import OwnCode, import_function

_KEYS = {
    "model": "mupkit_model",
    "base_width": "mup_base_width",
    "base_depth": "mup_base_depth",
    "fold": "mup_fold",
    "grow": "mup_grow",
    "vocab_size": "padded_vocab_size",
    "layers": "num_layers",
    "data": "data_path",
    "tokenizer": "mupkit_tokenizer",
    "encoding": "mupkit_encoding",
    "batch_size": "train_batch_size",
    "seq_length": "seq_length",
    "seed": "seed",
    "save_every": "checkpoint_factor",
    "optimizer": "optimizer",
    "lr": "lr",
    "lr_decay_style": "lr_decay_style",
    "scale_embedding_lr": "mup_embedding_lr_exponent",
}


def _own_optimizer(args: Namespace) -> str | None:
    return args.optimizer if ":" in (args.optimizer or "") else None


def run_config(args: Namespace) -> RunConfig:
    flags = vars(args)
    overrides = {key: flags[flag] for flag, key in _KEYS.items() if flags.get(flag) is not None}
    if args.optimizer:
        overrides["mupkit_optimizer"] = None
    if _own_optimizer(args):
        del overrides["optimizer"]
    if "as_is" not in flags:  # a check takes them as `OwnCode`; a run stores their names
        own = {"mupkit_optimizer": _own_optimizer(args), "mupkit_loss": flags.get("loss")}
        overrides |= {key: spec for key, spec in own.items() if spec}
    paths = (flags.get(flag) for flag in ("deepspeed_config", "deepspeed"))
    return read_config(args.config, next((p for p in paths if isinstance(p, str)), None), overrides)


def own_code(args: Namespace) -> OwnCode:
    specs = {key: vars(args).get(key) for key in ("loss", "batches", "scheduler")}
    specs["optimizer"] = _own_optimizer(args)
    functions = {key: import_function(spec) for key, spec in specs.items() if spec}
    return OwnCode(as_is=args.as_is or "optimizer" in functions, **functions)


def engine_options(args: Namespace) -> EngineOptions:
    return EngineOptions(args.engine, args.precision, args.zero_stage, args.pipe_stages)
