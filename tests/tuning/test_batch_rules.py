import math

import pytest
import torch

from mupkit.scaling.plan.rules import Scale
from mupkit.tuning.batch_rules import BATCH_RULES, Exponent

# The rules hold in the limit of small steps, and of noise that outweighs the gradient.
TUNED = {"lr": 0.01, "weight_decay": 0.05, "eps": 10.0, "beta1": 0.995, "beta2": 0.99}
STEPS, NOISE, WEIGHTS = 1600, 20.0, 20_000


def carried(rule, **ratios):
    return TUNED | BATCH_RULES[rule].apply(TUNED, Scale(**ratios), {})


def path(values, batch=1, steps=STEPS):
    """The mean and std of AdamW's weights on a noisy quadratic, at each tenth of the run."""
    weights, points = torch.full((WEIGHTS,), 2.0), []
    betas = values["beta1"], values["beta2"]
    optimizer = torch.optim.AdamW([weights], values["lr"], betas, values["eps"], 0.0)
    optimizer.param_groups[0]["weight_decay"] = values["weight_decay"]
    for step in range(1, steps + 1):
        # The noise falls tenfold on the way, so it matters how long the averages remember.
        noise = NOISE * (3 if step <= steps // 5 else 0.3) / math.sqrt(batch)
        weights.grad = 0.3 * weights + noise * torch.randn(WEIGHTS)
        optimizer.step()
        if step % (steps // 10) == 0:
            points.append(torch.stack([2 - weights.mean(), weights.std()]))
    return torch.stack(points)


def gap(first, second):
    return float(((first - second).norm(dim=0) / second.norm(dim=0)).max())


@pytest.fixture(scope="module")
def proxy():
    torch.manual_seed(0)
    return path(TUNED)


@pytest.mark.parametrize("rule", ["sqrt", "completedp"])
def test_four_times_the_batch_follows_the_same_path_in_a_quarter_of_the_steps(proxy, rule):
    assert gap(path(carried(rule, batch=4), 4, STEPS // 4), proxy) < 0.03


@pytest.mark.parametrize("held", TUNED)
def test_the_path_departs_if_any_one_setting_is_held(proxy, held):
    values = carried("sqrt", batch=4) | {held: TUNED[held]}
    assert gap(path(values, 4, STEPS // 4), proxy) > 0.03


def test_completedp_keeps_the_spread_of_a_longer_run():
    """Without a signal, the weights' spread shows the run's length in the SDE's own time."""

    def spread(values, steps):
        weights = torch.zeros(WEIGHTS)
        options = {"lr": values["lr"], "betas": (values["beta1"], values["beta2"])}
        optimizer = torch.optim.AdamW([weights], weight_decay=values["weight_decay"], **options)
        for _ in range(steps):
            weights.grad = torch.randn(WEIGHTS)
            optimizer.step()
        return float(weights.std())

    wanted = spread(TUNED, 300)
    assert spread(carried("completedp", tokens=4), 1200) == pytest.approx(wanted, rel=0.03)
    assert abs(spread(carried("sqrt", tokens=4), 1200) / wanted - 1) > 0.03


def test_betas_agree_with_the_linear_rule_and_stay_valid_where_it_does_not():
    assert 1 - carried("sqrt", batch=2)["beta2"] == pytest.approx(2 * 0.01, rel=0.01)
    assert 0 < carried("sqrt", batch=200)["beta2"] < 1


def test_fitted_uses_each_exponent_and_leaves_other_settings():
    by_ratio = {
        ratio: Exponent(value=value, error=0.1, measured=(1, 4))
        for ratio, value in {"batch": 0.5, "tokens": -1 / 3}.items()
    }
    scaled = BATCH_RULES["fitted"].apply(TUNED, Scale(batch=9, tokens=8), {"lr": by_ratio})
    assert scaled == {"lr": pytest.approx(TUNED["lr"] * 3 / 2)}
