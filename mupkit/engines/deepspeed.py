"""Training steps on a DeepSpeed engine."""

import copy
import gc
import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from mupkit.engines import world
from mupkit.engines.batches import Loss, place
from mupkit.engines.deepspeed_config import precision_of, with_precision_sections, zero_stage
from mupkit.engines.deepspeed_safety import (
    lacks_loss_scaling,
    refuse_unsafe,
    require_own_optimizer,
)
from mupkit.engines.local import DTYPES, Engine, MakeOptimizer, Session
from mupkit.errors import MupkitError, MupkitWarning, require
from mupkit.trace.state import preserve_environment
from mupkit.util import compat, deepspeed_compat

ToPipeline = Callable[[nn.Module], nn.Module]


def start_deepspeed() -> ModuleType:
    deepspeed = require("deepspeed", "deepspeed")
    deepspeed_compat.disable_shared_memory_op(deepspeed)
    if world.join()[1] == 1:
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed needs it even without a launcher
    deepspeed.init_distributed(dist.get_backend())
    return deepspeed


def keep_only(groups: list[dict[str, Any]], module: nn.Module) -> None:
    """Drop parameters that are frozen or on another pipeline stage: ZeRO fails on either.

    Stages reduce one norm for each group, and hang unless all have as many. ZeRO also fails on an
    empty group, so a stage that holds none of a group gets a stand-in that nothing reads.
    """
    groups[:] = [group for group in groups if any(p.requires_grad for p in group["params"])]
    held = {id(parameter) for parameter in module.parameters() if parameter.requires_grad}
    for index, group in enumerate(groups):
        kept = [parameter for parameter in group["params"] if id(parameter) in held]
        if not kept:
            kept = [nn.Parameter(group["params"][0].new_zeros(2, 2))]
            module.register_parameter(f"mupkit_stand_in_{index}", kept[0])
        group["params"] = kept


def undo_empty_step(wrapper: Any) -> None:
    """Undo the step on zero gradients that DeepSpeed starts with, in bf16 without ZeRO.

    That step decays the fp32 copies of the weights, and shifts Adam's bias correction.
    """
    if copies := list(deepspeed_compat.fp32_copies(wrapper)):
        for half, full in copies:
            full.data.copy_(half)
        wrapper.optimizer.state.clear()


class DeepSpeedEngine(Engine):
    """Run `coord_check`'s steps on DeepSpeed. Every rank passes the same, whole batch.

    Args:
        config: DeepSpeed's config, of which ZeRO, precision and accumulation are used.
        clip: The gradient norm to clip to; 0 for none.
        pipeline: model -> a `PipelineModule` made of that model's own modules.

    Raises:
        MupkitError: If DeepSpeed is missing, or would not take the optimizer's own steps.

    Example:
        >>> DeepSpeedEngine({"zero_optimization": {"stage": 3}}).describe()
        'DeepSpeed ZeRO 3, 1 ranks, ..., fp32'
    """

    def __init__(
        self, config: dict[str, Any], *, clip: float = 0.0, pipeline: ToPipeline | None = None
    ) -> None:
        config, notes = with_precision_sections(config)
        for note in notes:
            warnings.warn(note, MupkitWarning, stacklevel=2)
        with preserve_environment():
            self.deepspeed = start_deepspeed()
        super().__init__(
            device=world.rank_device(),
            precision=precision_of(config),
            accumulation=config.get("gradient_accumulation_steps", 1),
            clip=clip,
        )
        self.pipeline = pipeline
        self.rank, self.ranks = world.join()
        kept = ("zero_optimization", "fp16", "bf16", "gradient_accumulation_steps", "data_types")
        self.config = {key: config[key] for key in kept if key in config} | {
            "train_micro_batch_size_per_gpu": 1,  # only DeepSpeed's own data loader uses it
            "gradient_clipping": clip,
            "steps_per_print": 2**31,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        refuse_unsafe(self.config, None, pipeline is not None)

    def _shards_weights(self) -> bool:
        return zero_stage(self.config) == 3

    def describe(self) -> str:
        assert self.device
        kind = f"DeepSpeed ZeRO {zero_stage(self.config)}{', pipeline' if self.pipeline else ''}"
        return f"{kind}, {self.ranks} ranks, {self.device.type}, {self.precision}"

    def start(self, model: nn.Module, optimizer: MakeOptimizer, loss: Loss) -> Session:
        start_deepspeed()
        kind = PipelineSession if self.pipeline else DeepSpeedSession
        if zero_stage(self.config) < 3:
            model.to(self.device)
        return kind(self, model, optimizer(model), loss)


class DeepSpeedSession(Session):
    engine: DeepSpeedEngine

    def _prepare(self) -> None:
        engine = self.engine
        refuse_unsafe(engine.config, self.optimizer, engine.pipeline is not None)
        module = engine.pipeline(self.model) if engine.pipeline else self.model
        keep_only(self.optimizer.param_groups, module)
        held = {id(parameter) for parameter in module.parameters()}
        self.parameters = {n: p for n, p in self.parameters.items() if id(p) in held}
        if zero_stage(engine.config) == 3:
            self._shard_on_the_way()
        self.runner, *_ = engine.deepspeed.initialize(
            model=module, optimizer=self.optimizer, config=copy.deepcopy(engine.config)
        )
        require_own_optimizer(self.runner, self.optimizer)
        undo_empty_step(self.runner.optimizer)

    def _shard_on_the_way(self) -> None:
        """Move one parameter at a time. `initialize` would move the whole model, and then shard."""
        engine, dtype = self.engine, DTYPES[self.engine.precision]
        assert engine.device
        for parameter in self.model.parameters():
            if engine.precision != "fp32" and parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
        config = copy.deepcopy(engine.config)
        engine.deepspeed.zero.Init(module=self.model, config_dict_or_path=config, dtype=dtype)
        for module in self.model.modules():
            compat.move_buffers(module, engine.device)
        self.device = engine.device

    def _with_loss_scale(self, loss: Tensor) -> Tensor:
        """Set the loss's gradient outright, since only some releases of DeepSpeed scale it."""
        if loss.requires_grad and lacks_loss_scaling(self.engine.config):
            scale = deepspeed_compat.loss_scale(self.runner.optimizer) / self.engine.accumulation
            loss.register_hook(lambda gradient: torch.ones_like(gradient) * scale)
        return loss

    def _parts(self, batch: Any) -> list[Any]:
        half = None if self.engine.precision == "fp32" else DTYPES[self.engine.precision]
        return [place(part, self.device, half) for part in super()._parts(batch)]

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _train(self, batch: Any, before_update: Callable[[], None]) -> float:
        parts = self._parts(batch)
        losses = []
        skipped = self.runner.skipped_steps
        for part in parts:
            losses.append(self._forward(part))
            self.before_backward(losses[-1])
            self.runner.backward(self._with_loss_scale(losses[-1]))
            if part is parts[-1]:
                before_update()
            self.runner.step()
        self.skipped = self.runner.skipped_steps > skipped
        return self._mean(losses)

    def weight(self, name: str) -> Tensor:
        return deepspeed_compat.master_weight(self.runner, self.parameters[name])

    def gradient(self, name: str) -> Tensor | None:
        utils = require("deepspeed", "deepspeed").utils
        gradient: Tensor | None = utils.safe_get_full_grad(self.parameters[name])
        if gradient is None or self.engine.precision != "fp16":
            return gradient
        return gradient.float() / deepspeed_compat.loss_scale(self.runner.optimizer)

    def save(self, folder: Path) -> None:
        self.runner.save_checkpoint(str(folder), tag="state", save_latest=False)

    def load(self, folder: Path) -> None:
        if self.runner.load_checkpoint(str(folder), tag="state")[0] is None:
            raise MupkitError(f"{folder} holds no DeepSpeed checkpoint.")

    def close(self) -> None:
        self.runner.destroy()


class PipelineSession(DeepSpeedSession):
    """Runs a whole step in one call, on `(x, y)` batches, with the pipeline module's own loss."""

    def _prepare(self) -> None:
        gc.collect()  # earlier pipeline engines are cycles, which would otherwise pile up
        before = compat.process_groups()
        super()._prepare()
        # DeepSpeed never frees a pipeline's process groups, with their sockets and threads.
        self._own_groups = list(compat.process_groups() - before)
        module, own_loss = self.runner.module, self.runner.module.loss_fn
        module.register_forward_pre_hook(lambda *_: self.before_forward())
        if own_loss and lacks_loss_scaling(self.engine.config):
            vars(module)["loss_fn"] = lambda *args: self._with_loss_scale(own_loss(*args))

    def _parts(self, batch: Any) -> list[Any]:
        grid = self.runner.grid
        return self._micro_batches(batch, grid.data_parallel_id, grid.data_parallel_size)

    def evaluate(self, batch: Any) -> float:
        self.runner.reset_activation_shape()
        training = self.model.training
        loss = float(self.runner.eval_batch(iter(self._parts(batch))))
        self.runner.reset_activation_shape()
        self.model.train(training)
        return loss

    def _train(self, batch: Any, before_update: Callable[[], None]) -> float:
        runner, skipped = self.runner, self.runner.skipped_steps

        def update(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            before_update()
            original(*args, **kwargs)

        with deepspeed_compat.wrapping_updates(runner, update):
            loss = float(runner.train_batch(iter(self._parts(batch))))
        self.skipped = runner.skipped_steps > skipped
        return loss

    def gather_stages(self) -> None:
        everything = dict(self.model.named_parameters())
        for stage in self.engine.gather({n: p.detach().cpu() for n, p in self.parameters.items()}):
            for name, tensor in stage.items():
                everything[name].data.copy_(tensor)

    def close(self) -> None:
        super().close()
        deepspeed_compat.release_pipeline(self.runner)
        dist.barrier()
        for group in self._own_groups:
            dist.destroy_process_group(group)
        self._own_groups.clear()
