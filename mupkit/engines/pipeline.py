"""Training steps on DeepSpeed's pipeline engine, which runs a whole step in one call."""

import gc
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch import distributed as dist

from mupkit.engines.deepspeed import DeepSpeedSession
from mupkit.trace.tape import tensors_in


def _groups() -> set[Any]:
    return set(dist.distributed_c10d._world.pg_map)


class PipelineSession(DeepSpeedSession):
    """Takes `(x, y)` batches, and uses the pipeline module's own loss."""

    def _prepare(self) -> None:
        gc.collect()  # earlier pipeline engines are cycles, which would otherwise pile up
        before = _groups()
        super()._prepare()
        # DeepSpeed never frees a pipeline's process groups, with their sockets and threads.
        self._own_groups = list(_groups() - before)
        self.runner.module.register_forward_pre_hook(lambda *_: self.before_forward())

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
        update = type(runner)._take_model_step

        def observed_update(*args: Any, **kwargs: Any) -> None:
            before_update()
            update(runner, *args, **kwargs)

        runner._take_model_step = observed_update
        try:
            loss = float(runner.train_batch(iter(self._parts(batch))))
        finally:
            del runner._take_model_step
        self.skipped = runner.skipped_steps > skipped
        return loss

    def reunite(self) -> None:
        everything = dict(self.model.named_parameters())
        for stage in self.engine.gather({n: p.detach().cpu() for n, p in self.parameters.items()}):
            for name, tensor in stage.items():
                everything[name].data.copy_(tensor)

    def close(self) -> None:
        super().close()
        # Hooks on these tensors point back at the engine, in a cycle that Python cannot see.
        for key, value in vars(self.runner).items():
            if key == "pipe_buffers" or tensors_in(
                value if isinstance(value, Tensor | tuple) else ()
            ):
                vars(self.runner)[key] = None
        dist.barrier()
        for group in self._own_groups:
            dist.destroy_process_group(group)
        self._own_groups.clear()
        # DeepSpeed keeps the grid in a global, where it would break the next plain engine.
        self.engine.deepspeed.utils.groups.mpu = None
