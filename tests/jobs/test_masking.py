import shlex

import pytest

from mupkit.jobs.masking import path_scrubber, program_of, shown_command


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("python -u src/train.py --dim={width} --heads {width/64} --lr 3e-4 -v", None),
        ("/env/bin/python3.11 -m my.train model.dim={width} +seed={seed} --dir {out}", None),
        ("torchrun --nproc-per-node 2 train.py --multirun dim={width}", None),
        ("env HF_TOKEN=hf_abc python t.py", "env HF_TOKEN=*** python t.py"),
        ("sh run.sh abc --key abc --x=abc -pabc", "sh run.sh *** --key *** --x=*** ***"),
        ("t --db postgres://me:abc@host/x?a=1 https://h/a.py", "t --db *** ***"),
        ("t YWJj= YWJjZA== --key user=abc --pin 12345678901234", "t *** *** --key *** --pin ***"),
        ("sh -c 'TOKEN=abc python t.py {width}'", "sh -c TOKEN=***{width}"),
        ("""t --json '{"key": "abc", "dim": {width}}'""", "t --json ***{width}***"),
        ("'TOKEN=abc python t.py'", "TOKEN=***"),
    ],
)
def test_only_what_cannot_be_secret_is_shown(command, shown):
    assert shown_command(shlex.split(command)) == shlex.split(shown or command)


def test_path_loses_withheld_words_unless_the_word_is_the_path(here):
    paths = ["checkpoints/32/model.pt", "logs/run-hunter22.txt"]
    command = ["python", "t.py", "--save=checkpoints/{width}", "--key", "hunter22"]
    scrub = path_scrubber(command, [str(here / path) for path in paths])
    assert [*map(scrub, paths)] == ["checkpoints/32/model.pt", "logs/run-***.txt"]


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("env KEY=secret torchrun --nproc-per-node 2 src/train.py --dim=4", "src/train.py"),
        ("python3 -m torchtitan.train --config tiny", "torchtitan.train"),
        ("python deepy.py train.py tiny.yml", "train.py"),
        ("litgpt pretrain", "litgpt"),
        ("python -c secret", "python"),
    ],
)
def test_program_is_the_script_and_not_its_launcher(command, program):
    assert program_of(shown_command(shlex.split(command))) == program
