from mupkit.cli.main import main

BIG = """{
  "num-layers": 44, "hidden-size": 6144, "num-attention-heads": 64, "seq-length": 2048,
  "pos-emb": "rotary", "rotary-pct": 0.25, "no-weight-tying": True, "data-path": "absent/pile",
  "optimizer": {"type": "Adam", "params": {"lr": 1e-4}},
  "mup_output_temp": 2, "fp16": {"enabled": true},
}"""


def run(capsys, *args):
    try:
        status = main(list(map(str, args)))
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
