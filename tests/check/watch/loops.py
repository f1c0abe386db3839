"""One training, written as different trainers write it. Each loop takes a model and its groups."""

from functools import partial

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from zoo import cases
from zoo.models import optimizer_for
from zoo.script import cross_entropy

CLIP = 0.1


def batches(model):
    return cases.batches(type(model)) * 2


def like(optimizer, groups):
    return type(optimizer)(groups)


def plain(model, loss=cross_entropy, optimizer=None, backward=torch.Tensor.backward):
    optimizer = optimizer or optimizer_for(model)
    for x, y in batches(model):
        backward(loss(model, x, y))
        optimizer.step()
        optimizer.zero_grad()


def engine_call(model):
    def backward(loss):
        seed = (torch.ones_like(loss),)
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward((loss,), seed, False, False, (), True, accumulate_grad=True)

    plain(model, backward=backward)


def functional_gradients(model):
    def backward(loss):
        parameters = [p for p in model.parameters() if p.requires_grad]
        torch.autograd.grad(loss, parameters[-1], retain_graph=True)  # as for a statistic
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss, parameters), strict=True
        ):
            parameter.grad = gradient

    plain(model, backward=backward)


class Container(torch.optim.Optimizer):
    def __init__(self, optimizers, **settings):
        self.optimizers = optimizers
        super().__init__([p for o in optimizers for p in o.param_groups[0]["params"]], settings)

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


def functional_call(model):
    def run(x):
        copies = {name: parameter.clone() for name, parameter in model.named_parameters()}
        return torch.func.functional_call(model, copies, (x,))

    plain(model, lambda model, x, y: cross_entropy(run, x, y))


def container(model, **settings):
    whole = optimizer_for(model)
    parts = [like(whole, [group]) for group in whole.param_groups]
    plain(model, optimizer=Container(parts, **settings))


def steps_in_backward(model):
    whole = optimizer_for(model)

    def step(optimizer, _):
        optimizer.step()
        optimizer.zero_grad()

    for group in whole.param_groups:
        for parameter in group["params"]:
            own = like(whole, [group | {"params": [parameter]}])
            parameter.register_post_accumulate_grad_hook(partial(step, own))
    plain(model, optimizer=torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0))


def selective(function, *args):
    saved = partial(
        create_selective_checkpoint_contexts,
        [torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default],
    )
    return checkpoint(function, *args, use_reentrant=False, context_fn=saved)


def selective_around_model(model):
    plain(model, lambda model, x, y: cross_entropy(partial(selective, model), x, y))


def selective_inside(model):
    model.mixer.forward = partial(selective, model.mixer.forward)
    plain(model)


def mock_batch(model):
    x, y = batches(model)[0]
    for _ in range(2):
        cross_entropy(model, x.flip(0).roll(3, 1), torch.zeros_like(y)).backward()
    model.zero_grad()
    plain(model)


def counted_first_step(model):
    counters = [FlopCounterMode(display=False)]

    def loss(model, x, y):
        with counters.pop() if counters else torch.enable_grad():
            return cross_entropy(model, x, y)

    plain(model, loss)


def model_on_meta_first(model):
    with torch.device("meta"):
        twin = torch.nn.Linear(8, 8)
        twin(torch.randn(2, 8)).sum().backward()
    plain(model)


def trial_step_first(model):
    """Sharpness-aware minimization, with a trial that is too short to change the gradient."""
    optimizer = optimizer_for(model)
    for x, y in batches(model):
        cross_entropy(model, x, y).backward()
        starts = {p: p.detach().clone() for p in model.parameters() if p.grad is not None}
        for parameter in starts:
            parameter.data += 1e-5 * parameter.grad.sign()
        optimizer.zero_grad()
        cross_entropy(model, x, y).backward()
        for parameter, start in starts.items():
            parameter.data.copy_(start)
        optimizer.step()
        optimizer.zero_grad()


def masters(model, *, flat=False, unseen=False, micro_batches=1):
    """Step float32 copies, on clipped gradients from a buffer. `.grad` is always empty.

    With `flat`, each group's copy is one tensor. With `unseen`, autograd is given a dummy for each
    matrix, as by a kernel that writes to the buffer itself.
    """
    whole = optimizer_for(model)
    buffers = {p: torch.zeros(p.shape) for group in whole.param_groups for p in group["params"]}

    def take(parameter, gradient):
        buffers[parameter] += gradient
        return torch.ones_like(gradient) if unseen and gradient.ndim > 1 else None

    for parameter in buffers:
        parameter.register_hook(partial(take, parameter))
        parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    copies, groups = {}, []
    for group in whole.param_groups:
        runs = [group["params"]] if flat else [[p] for p in group["params"]]
        own = {torch.cat([p.detach().float().flatten() for p in run]): run for run in runs}
        groups.append(group | {"params": list(own)})
        copies |= own
    optimizer = like(whole, groups)
    for x, y in batches(model):
        for part in zip(x.chunk(micro_batches), y.chunk(micro_batches), strict=True):
            (cross_entropy(model, *part) / micro_batches).backward()
        for master, run in copies.items():
            master.grad = torch.cat([buffers[p].flatten() for p in run])
        torch.nn.utils.clip_grad_norm_(copies, CLIP)
        optimizer.step()
        for master, run in copies.items():
            for parameter, values in zip(run, master.split([p.numel() for p in run]), strict=True):
                parameter.data.copy_(values.view_as(parameter))
                buffers[parameter].zero_()


def by_hand(model, schedule=lambda t: 1.0):
    """The first steps of the model's own optimizer, with no torch optimizer."""
    groups = optimizer_for(model).param_groups
    settings = {p: group for group in groups for p in group["params"]}
    means, squares = ({p: torch.zeros_like(p) for p in settings} for _ in range(2))
    for t, (x, y) in enumerate(batches(model), 1):
        cross_entropy(model, x, y).backward()
        for parameter, group in settings.items():
            step = parameter.grad
            if "betas" in group:
                mean = means[parameter].lerp_(step, 0.1) / (1 - 0.9**t)
                square = squares[parameter].lerp_(step**2, 0.001) / (1 - 0.999**t)
                step = mean / (square.sqrt() + group["eps"])
            lr = group["lr"] * schedule(t)
            parameter.data -= lr * (step + group["weight_decay"] * parameter.data)
            parameter.grad = None


def chunked_loss(groups, body, readout):
    """The readout runs on detached chunks, each with its own backward pass."""
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0)
    for x, y in cases.batches(cases.MLP) * 2:
        hidden = body(x)
        chunks = [chunk.detach().requires_grad_() for chunk in hidden.chunk(4)]
        for chunk, targets in zip(chunks, y.chunk(4), strict=True):
            (F.cross_entropy(readout(chunk), targets) / 4).backward()
        hidden.backward(torch.cat([chunk.grad for chunk in chunks]))
        optimizer.step()
        optimizer.zero_grad()


LOOPS = {
    "engine call": engine_call,
    "functional gradients": functional_gradients,
    "functional call": functional_call,
    "container": container,
    "container with settings of its own": partial(container, lr=1.0, weight_decay=0.5),
    "steps in backward": steps_in_backward,
    "selective checkpoint around the model": selective_around_model,
    "selective checkpoint inside": selective_inside,
    "mock batch": mock_batch,
    "counted first step": counted_first_step,
    "model on meta first": model_on_meta_first,
    "trial step first": trial_step_first,
    "masters": masters,
    "flat masters": partial(masters, flat=True, micro_batches=2),
    "gradients that autograd does not see": partial(masters, unseen=True),
    "by hand": by_hand,
}
