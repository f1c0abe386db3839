"""Reports of records that are written down from theory, so that nothing trains."""

from dataclasses import replace

import pandas as pd

from mupkit.check.judge import judge
from tests.check.diagnose import synthetic

ODD_NAMES = ["</script><img src=x onerror=alert(1)>", "$\\no{$ \"&amp;'", "注意力[0]#:" + "w" * 150]
WRONG_LR = {"lr": {"hidden": 0.0}}


def report_of(records=None, **options):
    settings = {"embedding_lr_exponent": 0.0, "steps": 2, "interrupted": False}
    return judge(records or synthetic.ladder(**options), ["width"], settings).report


def growing_report(**options):
    """The hidden layer has the wrong learning rate, and its output grows after the first update."""
    records = []
    for record in synthetic.ladder(**WRONG_LR | options):
        at_init = {"first": 4.0, "hidden": 1.0, "last": 0.25}
        later = at_init | {"hidden": (record.width / 32) ** 0.5}
        records.append(replace(record, activations=(at_init, later)))
    return report_of(records)


def with_modules(report, rename):
    """`rename` gives the names that take a layer's place."""

    def tensors(name):
        return [f"{module}.weight" for module in rename(name.removesuffix(".weight"))]

    findings = [
        replace(
            finding,
            modules=tuple(new for name in finding.modules for new in rename(name)),
            tensors=tuple(new for name in finding.tensors for new in tensors(name)),
            symptom=finding.symptom.replace("hidden", rename("hidden")[0]),
        )
        for finding in report.findings
    ]
    frame = report.frame.assign(module=report.frame["module"].map(rename)).explode("module")
    fits = {new: fit for name, fit in report.evidence.tensors.items() for new in tensors(name)}
    return replace(
        report,
        findings=findings,
        frame=pd.DataFrame(frame).reset_index(drop=True),
        shares=[replace(s, tensor=new) for s in report.shares for new in tensors(s.tensor)],
        evidence=report.evidence.model_copy(update={"tensors": fits}),
    )


def oddly_named_report():
    names = dict(zip(["first", "hidden", "last"], ODD_NAMES, strict=True))
    return with_modules(growing_report(), lambda layer: [names[layer]])


def deep_report():
    """80 blocks of 10 layers."""
    blocks = [f"blocks.{block}.{layer}" for block in range(80) for layer in "abcdefghij"]
    return with_modules(growing_report(), lambda layer: blocks if layer == "hidden" else [layer])
