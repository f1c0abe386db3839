"""Training steps on DeepSpeed's pipeline engine, which runs a whole step in one call."""

import gc
from collections.abc import Callable
from typing import Any

from torch import distributed as dist

from mupkit.engines.deepspeed import DeepSpeedSession
from mupkit.engines.deepspeed_safety import lacks_loss_scaling
from mupkit.util import compat


class PipelineSession(DeepSpeedSession):
    """Takes `(x, y)` batches, and uses the pipeline module's own loss."""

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

        with compat.wrapping_updates(runner, update):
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
        compat.release_pipeline(self.runner)
        dist.barrier()
        for group in self._own_groups:
            dist.destroy_process_group(group)
        self._own_groups.clear()
