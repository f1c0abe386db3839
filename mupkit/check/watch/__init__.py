"""Watch a training loop that mupkit does not run, through PyTorch's global hooks.

`passes` sees the forward passes and `steps` the backward passes and updates. `watcher` makes a
record of both.
"""
