"""GPT-NeoX's config files as a target, and its and Megatron Core's names for the tensors."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mupkit.errors import MupkitError
from mupkit.neox import keys
from mupkit.neox.settings import Architecture
from mupkit.proxy.config import RunConfig, read_config
from mupkit.proxy.models import load_model
from mupkit.standalone.rule import Rule
from mupkit.transfer import hyperparameters, yaml_edit
from mupkit.transfer.model_description import ModelDescription
from mupkit.transfer.run_size import RunSize
from mupkit.transfer.target import CLIPPED_SGD, ConfigFiles, Target, TargetFlags, agreed
from mupkit.tuning.batch_rules import Values
from mupkit.util.fields import as_option
from mupkit.util.files import PathLike
from mupkit.util.yaml_file import read_yaml_text

_PARAMS = ("optimizer", "params")
_TYPE = ("optimizer", "type")
_NEOX_MUP_KEYS = {
    "mup_init_scale", "mup_attn_temp", "mup_output_temp", "mup_embedding_mult",
    "mup_rp_embedding_mult",
}  # fmt: skip
_MUPKIT_KEYS = {
    key for key in RunConfig.model_fields if key.startswith(("mup_", "mupkit_", "wsd_"))
} - _NEOX_MUP_KEYS
_NEOX_LR = 1e-3
_NEEDS_SETUP = "# This is muP only under mup_setup.py. Without that file, its lr is too high.\n"
# A module's other names: in NeoX, in Megatron Core, and in the built-in model's pipeline.
_MODULES = {
    "embed_in": ["word_embeddings"],
    "embed_pos": ["position_embeddings"],
    "input_layernorm": [],
    "attention.qk_layernorm": [],
    "attention.query_key_value": ["self_attention.linear_qkv"],
    "attention.dense": ["self_attention.linear_proj"],
    "post_attention_layernorm": ["pre_mlp_layernorm"],
    "mlp.dense_h_to_4h": ["mlp.linear1", "mlp.linear_fc1"],
    "mlp.dense_4h_to_h": ["mlp.linear2", "mlp.linear_fc2"],
    "final_layer_norm": ["*.norm", "final_layernorm"],
    "embed_out": ["output_layer"],
}
# With Transformer Engine, Megatron Core keeps these norms in the layer that follows.
_FUSED_NORMS = {
    "input_layernorm": "self_attention.linear_qkv",
    "post_attention_layernorm": "mlp.linear_fc1",
}


def _trainers_names(name: str, config: Architecture) -> list[str]:
    """Return all that the trainers call one tensor of the built-in model."""
    module, _, leaf = name.rpartition(".")
    modules = [module, *_MODULES[module]]
    if module == "input_layernorm" and config.gpt_j_residual and config.gpt_j_tied:
        modules.append("post_attention_layernorm")  # NeoX builds it, and never calls it
    if module == "embed_out" and config.no_weight_tying:
        modules.append("final_linear")
    if module == "final_layer_norm" and not config.no_weight_tying:
        modules.append("tied_modules.embedding.norm")
    found = [f"{other}.{leaf}" for other in modules]
    if "norm" in module and config.norm == "rmsnorm":
        found += [f"{other}.scale" for other in modules]
    if module in _FUSED_NORMS:
        found.append(f"{_FUSED_NORMS[module]}.layer_norm_{leaf}")
    return found


def _with_trainers_names(rules: list[Rule], config: Architecture) -> list[Rule]:
    """Return the rules under all of their tensors' names."""
    if config.norm == "layernorm" and not config.use_bias_in_norms:
        # NeoX never reads that key, so its norms have biases all the same.
        gains = [rule for rule in rules if rule.names[0].endswith("norm.weight")]
        rules = rules + [
            rule._replace(names=[rule.names[0].removesuffix("weight") + "bias"], constant=0.0)
            for rule in gains
        ]
    return [
        rule._replace(
            names=[other for name in rule.names for other in _trainers_names(name, config)]
        )
        for rule in rules
    ]


@dataclass(frozen=True, kw_only=True)
class NeoXTarget(Target):
    texts: list[str]

    @property
    def _is_json(self) -> bool:
        """Whether the files are plain JSON, which has no comments. NeoX needs that under Slurm."""
        try:
            return all(json.loads(text) is not None for text in self.texts)
        except ValueError:
            return False

    def named(self, rules: list[Rule]) -> list[Rule]:
        architecture = self.config.architecture
        if architecture.kv_heads < architecture.num_attention_heads and any(r.zeros for r in rules):
            raise MupkitError(
                "With grouped queries, GPT-NeoX and Megatron Core order the fused projection "
                "differently, so one file cannot zero the queries. Sweep without mup_zero_query."
            )
        return _with_trainers_names(rules, architecture)

    def _tuned_changes(self, values: Values, optimizer: str) -> dict[tuple[str, ...], Any]:
        """Return the settings that differ from the config's, by their path of keys."""
        old = hyperparameters.optimizer_options(hyperparameters.DEFAULTS[optimizer] | self.stated)
        new = hyperparameters.optimizer_options(values)
        changes: dict[tuple[str, ...], Any] = {}
        for key, value in new.items():
            if value != old.get(key):
                # NeoX passes its top-level decay to the optimizer.
                path = (key,) if key == "weight_decay" else (*_PARAMS, key)
                changes[path] = list(value) if key == "betas" else value
        if self.config.optimizer.params.weight_decay is not None and ("weight_decay",) in changes:
            changes[*_PARAMS, "weight_decay"] = new["weight_decay"]
        if "type" not in (self.config.neox.values.get("optimizer") or {}):
            changes[_TYPE] = "Adam"
        return changes

    def _other_changes(self, lr: float, optimizer: str) -> dict[str, tuple[Any, str]]:
        """Return, by key, the new value and the reason of each change that was not tuned."""
        config = self.config
        changes: dict[str, tuple[Any, str]] = {}
        if config.min_lr and lr != (old := self.stated.get("lr", _NEOX_LR)):
            changes["min_lr"] = float(f"{config.min_lr * lr / old:.12g}"), "keeps its ratio to lr"
        if config.use_mup:
            changes["use_mup"] = False, "NeoX's own muP would scale the model again"
        if config.mup_rp_embedding_mult != 1:
            changes["mup_rp_embedding_mult"] = 1.0, "folded; NeoX would apply it again"
        if optimizer == "sgd" and config.gradient_clipping:
            changes["gradient_clipping"] = 0.0, CLIPPED_SGD
        if self._is_json and "comment" not in config.neox.values:
            changes["comment"] = "needs-mup_setup.py", "the config alone is not muP"
        base = config.neox.values.get("rotary_emb_base")
        if isinstance(base, float) and base.is_integer():
            changes["rotary_emb_base"] = int(base), "NeoX takes only an integer"
        return changes

    def _warnings(self) -> list[str]:
        """Return what GPT-NeoX would refuse, or do differently from the proxy."""
        config, architecture = self.config, self.config.architecture
        known = {*Architecture.model_fields, *RunConfig.model_fields, *keys.KNOWN}
        warnings = []
        if unknown := [key for key in config.neox.sources if key not in known]:
            warnings.append(f"GPT-NeoX will refuse keys that it lacks: {', '.join(unknown)}.")
        if config.optimizer.type == "muon":
            warnings.append("GPT-NeoX has no Muon. mup_setup.make_optimizer makes one.")
        if config.lr_decay_style == "wsd":
            warnings.append("GPT-NeoX has no wsd schedule, and will refuse that lr_decay_style.")
        if config.optimizer.params.weight_decay is not None:
            warnings.append(
                "GPT-NeoX takes weight_decay at the top level, not in optimizer.params."
            )
        if architecture.gpt_j_residual and not architecture.use_bias_in_mlp:
            warnings.append(
                "With gpt_j_residual and no use_bias_in_mlp, GPT-NeoX (commit ea7aefd8) leaves "
                "attention's output out of the sum. The proxy has it."
            )
        ranks = _count(config, "model_parallel_size") or 1
        has_biases = architecture.use_bias_in_mlp or architecture.use_bias_in_attn_linear
        if architecture.gpt_j_residual and has_biases and ranks > 1:
            warnings.append(
                "With gpt_j_residual, GPT-NeoX adds the branches' output biases on each of the "
                f"{ranks} ranks of model_parallel_size, so they act {ranks} times as strongly as "
                "in the proxy."
            )
        return warnings

    def write(self, values: Values, optimizer: str) -> ConfigFiles:
        old = self.config.neox.values
        others = self._other_changes(values["lr"], optimizer)
        changes = self._tuned_changes(values, optimizer)
        changes |= {(key,): value for key, (value, _) in others.items()}
        removed = [key for key in self.config.neox.sources if key in _MUPKIT_KEYS]
        text, has_comments = yaml_edit.edited(self.texts, changes, removed)
        if not self._is_json:
            text = _NEEDS_SETUP + text
        rows = [(key, str(old.get(key)), str(value), why) for key, (value, why) in others.items()]
        if kind := changes.get(_TYPE):
            rows.append(
                ("optimizer.type", "-", kind, "NeoX's default, which it needs beside params")
            )
        rows += [(key, str(old.get(key)), "-", "NeoX refuses mupkit's keys") for key in removed]
        warnings = self._warnings()
        if not has_comments:
            warnings.append("config.yml could not keep all of the comments.")
        return ConfigFiles({"config.yml": text}, rows, warnings)


def _count(config: RunConfig, key: str) -> int | None:
    """Return a positive count, or None. To DeepSpeed's launcher, -1 is one yet to be found."""
    value = as_option(config.neox.values.get(key))
    return value if isinstance(value, int) and value > 0 else None


def _data_parallel_ranks(config: RunConfig) -> int | None:
    """Return the ranks that `global_num_gpus` gives. Without it, NeoX counts them at its start."""
    gpus = _count(config, "global_num_gpus")
    replica = max(1, config.pipe_parallel_size) * (_count(config, "model_parallel_size") or 1)
    return gpus // replica if gpus and gpus % replica == 0 else None


def _run_size(config: RunConfig, given: RunSize, ranks: int | None) -> RunSize:
    """Return the target's batch and length. Raise if a flag contradicts the config."""
    ranks = agreed("--data-parallel", ranks, _data_parallel_ranks(config), "global_num_gpus")
    batch, micro = config.train_batch_size, config.train_micro_batch_size_per_gpu
    if not batch and micro and ranks:
        batch = micro * config.gradient_accumulation_steps * ranks
    if micro and (given.batch_size or 0) % (micro * config.gradient_accumulation_steps):
        raise MupkitError(
            f"--batch-size {given.batch_size} is no multiple of the config's micro-batch times its "
            "accumulation. It counts the sequences of all ranks."
        )
    steps = config.train_iters if "train_iters" in config.neox.sources else None
    return RunSize(
        agreed("--batch-size", given.batch_size, batch, "the config"),
        agreed("--seq-length", given.seq_length, config.seq_length, "the config"),
        agreed("--steps", given.steps, steps, "the config"),
    )


def read_neox_target(paths: Sequence[PathLike], given: TargetFlags, encoding: str | None) -> Target:
    """Merge GPT-NeoX's files into a target."""
    config = read_config(paths, overrides={"mupkit_encoding": encoding} if encoding else None)
    if own := config.mupkit_model or config.mupkit_optimizer:
        raise MupkitError(
            f"This config names {own}, which GPT-NeoX cannot build. Give --config a Hugging Face "
            "config itself; for code of your own, use mupkit.parametrize."
        )
    if "hidden_size" not in config.neox.sources:
        raise MupkitError(
            f"{', '.join(map(str, paths))} describes no model: it has neither GPT-NeoX's "
            "hidden_size nor Hugging Face's model_type."
        )
    stated = agreed("--vocab-size", given.vocab_size, config.padded_vocab_size, "the config")
    vocab_size = stated or config.vocabulary(None)
    guess = f"Shapes are for a vocabulary of {vocab_size} (--vocab-size); no factor depends on it."
    return NeoXTarget(
        model=ModelDescription.of(load_model(config, vocab_size)),
        size=_run_size(config, given.size, given.data_parallel),
        notes=() if stated else (guess,),
        config=config,
        optimizer=config.optimizer.type,
        stated=hyperparameters.stated_in(config),
        texts=[read_yaml_text(path, encoding) for path in paths],
    )
