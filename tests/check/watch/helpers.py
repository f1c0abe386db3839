import torch

import mupkit
from mupkit.check.judge import judge_watched
from mupkit.check.record_files import load_records
from mupkit.check.sizes import axes_of
from mupkit.util.compat import innermost_mode


def judge_folder(folder):
    records = load_records(folder)
    return judge_watched(records, axes_of(records)).report


def observed(folder, run, widths=(32, 64, 128, 256), seeds=2):
    """The report on `run(width)`."""
    for width in widths:
        for seed in range(seeds):
            torch.manual_seed(seed)
            with mupkit.observe(folder, width=width):
                run(width)
    return judge_folder(folder)


def hooks():
    """All that a watcher puts into the process."""
    tables = [
        torch.nn.modules.module._global_forward_hooks,
        torch.nn.modules.module._global_forward_pre_hooks,
        torch.optim.Optimizer.step.__globals__["_global_optimizer_pre_hooks"],
        torch.optim.Optimizer.step.__globals__["_global_optimizer_post_hooks"],
    ]
    return (
        [list(table) for table in tables],
        torch.autograd.Variable._execution_engine,
        torch.optim.Optimizer.add_param_group,
        innermost_mode(),
    )
