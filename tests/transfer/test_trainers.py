"""Other trainers, set up only through `mup_setup.py`, take the steps of mupkit's own."""

import json

import pytest
import torch

from mupkit.engines.batches import default_loss, prediction_loss
from tests.engines.launch import launch
from tests.helpers import distance, every
from tests.transfer import pipeline
from tests.transfer.helpers import (
    NEOX,
    SEED,
    STEPS,
    TRAINING,
    Reference,
    swept,
    transfer,
    write,
)

SAME, SAME_UNDER_MUON, OTHER = 1e-3, 0.05, 0.1
"""Of the distance that the logits moved, as in the tests of folding."""
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 256}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
GATED = {"intermediate_size": 128, "num_key_value_heads": 1, "head_dim": 32}
HUGGING_FACE = {
    "gemma": GATED,
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": GATED | {"tie_word_embeddings": True},
    "qwen3": GATED,
    "mixtral": GATED | {"num_local_experts": 4},
}
MUON = {"lr": 0.02, "adjust_lr_fn": "match_rms_adamw", "adam_lr": 0.01, "adam_weight_decay": 0.1}
BUILT_IN = {
    "zeros": {"mup_zero_query": True, "mup_zero_readout": True, "mup_depth_alpha": 0.5},
    "grouped": {"num_kv_heads": 1, "activation": "swiglu", "norm": "rmsnorm", "mup_grow": "heads"}
    | {"num_attention_heads": 8, "mup_embedding_lr_exponent": -0.5},
    "muon": {"optimizer": {"type": "muon", "params": MUON}},
    "sgd": {"optimizer": {"type": "sgd", "params": {"lr": 0.1, "momentum": 0.9}}}
    | {"pos_emb": "learned", "mup_rp_embedding_mult": 2, "use_qk_layernorm": True},
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    path = write(folder / "big.yml", NEOX | {"no_weight_tying": False})
    return folder, transfer(folder, swept(path), path).setup(), Reference(path)


def loop(reference, setup):
    model = reference.plain()
    setup.scale_init(model)
    optimizer = setup.make_optimizer(model)
    for batch, lr in zip(reference.batches, reference.lrs, strict=True):
        for group in optimizer.param_groups:  # as Megatron's scheduler does
            group.update(lr=lr, weight_decay=setup.SETTINGS["weight_decay"])
        optimizer.zero_grad()
        default_loss(model, batch).backward()
        optimizer.step()
    return model


def without(monkeypatch, setup, factor):
    """Take one kind of factor out of a file's rules."""
    monkeypatch.setattr(setup, "RULES", [rule._replace(**{factor: 1.0}) for rule in setup.RULES])


@pytest.mark.parametrize("case", BUILT_IN)
def test_a_loop_that_writes_one_rate_and_one_decay(tmp_path, case, monkeypatch):
    path = write(tmp_path / "big.yml", NEOX | BUILT_IN[case])
    setup, reference = transfer(tmp_path, swept(path), path).setup(), Reference(path)
    same = SAME_UNDER_MUON if case == "muon" else SAME
    assert reference.miss(loop(reference, setup)) < same
    without(monkeypatch, setup, "lr")
    assert reference.miss(loop(reference, setup)) > OTHER


@pytest.mark.parametrize("factor", ["lr", "decay", "eps", "init"])
def test_the_comparison_sees_each_factor(tied, factor, monkeypatch):
    _, setup, reference = tied
    without(monkeypatch, setup, factor)
    assert reference.miss(loop(reference, setup)) > 2 * SAME


@pytest.mark.parametrize("family", every(len(HUGGING_FACE), HUGGING_FACE))
def test_hugging_faces_trainer(tmp_path, family, monkeypatch):
    from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

    config = write(tmp_path / "config.json", {"model_type": family} | SIZES | HUGGING_FACE[family])
    path = write(tmp_path / "run.yml", TRAINING | {"mupkit_model": f"hf:{config}"})
    result = transfer(tmp_path, swept(path), tmp_path)
    setup, reference = result.setup(), Reference(path)
    assert (result.out / "config.json").read_text() == config.read_text()
    tuned = json.loads((result.out / "training_args.json").read_text())

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            for x, y in reference.batches:
                yield from ({"input_ids": a, "labels": b} for a, b in zip(x, y, strict=True))

    def train(make_optimizer):
        torch.manual_seed(SEED)
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(result.out))
        setup.scale_init(model)
        arguments = TrainingArguments(
            tmp_path / "run", per_device_train_batch_size=4, max_steps=STEPS, max_grad_norm=0,
            use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, **tuned,
        )  # fmt: skip
        Trainer(
            model, arguments, train_dataset=Rows(), optimizers=(make_optimizer(model), None),
            compute_loss_func=lambda output, labels, **_: prediction_loss(output, labels),
        ).train()  # fmt: skip
        return model

    assert reference.miss(train(setup.make_optimizer)) < SAME
    with pytest.raises(ValueError, match="The factors were lost"):
        train(lambda model: None)
    without(monkeypatch, setup, "lr")
    assert reference.miss(train(setup.make_optimizer)) > OTHER


@pytest.mark.slow
def test_lightning(tied, monkeypatch):
    import lightning

    _, setup, reference = tied

    class Task(lightning.LightningModule):
        def __init__(self, make_optimizer):
            super().__init__()
            self.net, self.make_optimizer = reference.plain(), make_optimizer
            setup.scale_init(self)

        def training_step(self, batch, index):
            for group in self.trainer.optimizers[0].param_groups:  # inside step()'s closure
                group["lr"] = reference.lrs[index]
            return default_loss(self.net, batch)

        def configure_optimizers(self):
            return self.make_optimizer(self)

    def train(make_optimizer):
        task = Task(make_optimizer)
        lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(
            task, torch.utils.data.DataLoader(reference.batches, batch_size=None)
        )
        return task.net

    assert reference.miss(train(setup.make_optimizer)) < SAME
    without(monkeypatch, setup, "lr")
    assert reference.miss(train(setup.make_optimizer)) > OTHER


@pytest.mark.slow
def test_two_pipeline_stages_and_sharded_inits(tied):
    folder, setup, reference = tied
    torch.save((reference.batches, reference.lrs), folder / "steps.pt")
    status, output = launch("torchrun", pipeline.__file__, folder)
    assert status == 0, output[-4000:]
    first, last = (torch.load(folder / f"rank{rank}.pt") for rank in range(2))
    assert first["file"].keys() != last["file"].keys()

    def joined(case):
        model = reference.plain()
        assert model.load_state_dict(first[case] | last[case], False)[0] == ["embed_out.weight"]
        return model

    assert reference.miss(joined("file")) < SAME
    assert reference.miss(joined("one rate")) > OTHER
    setup.scale_init(whole := reference.plain())
    assert distance(whole, reference.plain()) > 0.1
    for case in ("fsdp2", "zero3"):
        assert distance(joined(case), whole) < 1e-6
