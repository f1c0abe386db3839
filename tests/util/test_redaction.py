"""No file that mupkit writes holds a secret from a config."""

from pathlib import Path

import pytest
import yaml

from mupkit.util.redaction import without_credentials, without_urls
from tests.cli.helpers import contents, run
from tests.proxy.helpers import sweep, train

CONFIG = """
num_layers: 1
hidden_size: 16
num_attention_heads: 2
log_interval: 10
vocab_file: https://files.invalid/HUNTER1/vocab.json
wandb_api_key: HUNTER2
tracking: {url: "https://me:HUNTER3@mlflow.invalid"}
"""


def leaks(folder):
    return [name for name, content in contents(Path(folder)).items() if b"HUNTER" in content]


@pytest.mark.parametrize(
    ("url", "in_a_report", "in_a_config"),
    [
        ("s3://bucket/pile", "s3://***", "s3://bucket/pile"),
        ("https://me:p@ss/word@host/a", "https://***", "https://***@host/a"),
        ("https://host/a?sig=abc&b=1", "https://***", "https://host/a?***"),
        ("data/pile", "data/pile", "data/pile"),
    ],
)
def test_url_loses_what_may_be_secret(url, in_a_report, in_a_config):
    assert without_urls({"paths": [url, 1]}) == {"paths": [in_a_report, 1]}
    assert without_credentials(f'["{url}", "a@b"]') == f'["{in_a_config}", "a@b"]'


def test_check_of_a_config_names_no_url(here, capsys):
    Path("my.yml").write_text(CONFIG + "data_path: https://me:HUNTER4@data.invalid/pile")
    flags = "--config my.yml --widths 16 32 --seeds 1 --steps 2 --out o"
    assert "https://*** is absent" in run(capsys, "check", *flags.split())[1]
    assert (Path("o/report.json").exists(), leaks("o")) == (True, [])


def test_sweep_run_and_transfer_keep_no_secret_of_the_config(here, capsys):
    Path("my.yml").write_text(CONFIG)
    assert sweep(capsys, "--config my.yml", "o/sweep")[0] == 0
    assert yaml.safe_load(Path("o/sweep/target.yml").read_text())["log_interval"] == 10
    assert train(capsys, "--config my.yml", "o/run")[0] == 0
    Path("big.yml").write_text(CONFIG.replace("/HUNTER1", "").replace("HUNTER2", "null"))
    flags = "--tuned o/sweep --config big.yml --vocab-size 256 --out o/transfer"
    status, out, error = run(capsys, "transfer", *flags.split())
    assert (status, "login or query of a URL" in " ".join(out.split())) == (0, True), error
    assert leaks("o") == []
