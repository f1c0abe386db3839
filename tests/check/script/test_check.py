"""`mupkit check -- COMMAND`, on real processes."""

import json
import re
import shlex
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import mupkit
from tests.cli.helpers import contents, run
from tests.helpers import ROOT, causes

# It imports nothing of mupkit's. `{before}`, `{built}` and `{after}` take a test's own lines.
SCRIPT = """
import os, subprocess, sys, time
width = int(sys.argv[1])
print("starting at", width)
with open("calls", "a") as calls:
    print(width, os.getpid(), file=calls)
{before}
import torch
from torch import nn
torch.manual_seed(1337)
model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
model.append(nn.Linear(width, 4, bias=False))
nn.init.zeros_(model[4].weight)
wide, rest = [model[2].weight, model[4].weight], [*model[0].parameters(), model[2].bias]
optimizer = torch.optim.Adam([dict(params=wide, lr=0.1 * 32 / width), dict(params=rest, lr=0.1)])
{built}
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 1e5))
model = torch.compile(model, fullgraph=True) if "compile" in sys.argv else model
assert hasattr(model, "_orig_mod") == ("compile" in sys.argv)
data = torch.randn(50, 256, 8, generator=torch.Generator().manual_seed(0))
for step, x in enumerate(data):
    nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    {after}
torch.save(model.state_dict(), "checkpoint.pt")
"""


def write(before="", after="", built=""):
    Path("train.py").write_text(SCRIPT.format(before=before, built=built, after=after))
    return [sys.executable, "train.py", "{width}"]


def check(capsys, command, *flags):
    return run(
        capsys, "check", "--widths", 32, 256, "--seeds", 1, "--out", "out", *flags, "--", *command
    )


def calls():
    return [tuple(map(int, line.split())) for line in Path("calls").read_text().splitlines()]


def alive(pids):
    processes = [p for p in psutil.process_iter(["status"]) if p.pid in pids]
    return [p for p in processes if p.info["status"] != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("seeds", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_shell_script_is_stopped_whole_and_its_warm_up_skipped(seeds, here, capsys):
    helper = "subprocess.Popen(['sh', '-c', 'setsid sleep 600 & echo 0 $! >> calls'])"
    command = shlex.join(write(before=helper)[:2])
    Path("run.sh").write_text(f'echo "$2" > argument\n{command} "$1"\ntouch went_on\n')
    hostile = "$(touch pwned); `touch pwned`"
    status, out, _ = check(capsys, ["sh", "run.sh", "{width}", hostile], "--seeds", seeds)
    assert status == 0, out
    assert Path("argument").read_text() == hostile + "\n"
    assert not {"went_on", "checkpoint.pt", "pwned"} & {path.name for path in here.iterdir()}
    assert (len(calls()), alive([pid for _, pid in calls()])) == (4 * seeds, [])
    assert ("has no {seed}, so seeds were varied by" in out) == (seeds > 1)
    assert "To skip the warm-up" in out
    report = mupkit.Report.load("out")
    assert report.frame.query("module == '0' and t == 1")["l1"].nunique() == 2 * seeds
    assert run(capsys, "check", "--records", "out/records", "--out", "again")[0] == 0
    assert mupkit.Report.load("again").shares == report.shares


def test_seed_that_changes_nothing_counts_once_and_saving_harms_nothing(here, capsys):
    Path("checkpoint.pt").write_text("a month of work")
    built = """
assert not os.listdir(sys.argv[3]) and not os.path.exists("step-0.pt")
for path in ("checkpoint.pt", sys.argv[3] + "/model.pt", "log-of-HUNTER2"):
    torch.save(model.state_dict(), path)
"""
    command = write(built=built, after="torch.save(model.state_dict(), f'step-{step}.pt')")
    command = ["env", "TOKEN=HUNTER1", *command, "{seed}", "{out}", "compile", "--key=HUNTER2"]
    status, out, _ = check(capsys, command, "--seeds", 3)
    assert Path("checkpoint.pt").read_text() == "a month of work"
    assert sorted(path.name for path in here.iterdir()) == [
        "calls",
        "checkpoint.pt",
        "out",
        "train.py",
    ]
    assert (status, [width for width, _ in calls()]) == (0, [32, 32, 256])
    assert "Seeds were not varied: {seed} changed nothing" in out
    report = mupkit.Report.load("out")
    held_back, removed, kept = (note.rpartition(": ")[2] for note in report.notes[-3:])
    assert (held_back, kept) == ("checkpoint.pt.", "calls.")
    assert removed == "log-of-***, step-0.pt, step-1.pt, step-2.pt, step-3.pt."
    assert report.settings["command"][-4:] == ["{seed}", "{out}", "***", "--key=***"]
    assert not any(b"HUNTER" in content for content in contents(here / "out").values())


def starting_weights(width, seed):
    """The script's own, if the seed is 1337."""
    torch.manual_seed(seed)
    layers = nn.Linear(8, width), nn.ReLU(), nn.Linear(width, width)
    return nn.Sequential(*layers).state_dict()


@pytest.mark.slow
def test_run_that_takes_a_growing_matrix_from_a_checkpoint_is_an_error(here, capsys):
    np.save("32.npy", starting_weights(32, seed=1)["2.weight"])
    load = "model[2].weight.data.copy_(torch.tensor(numpy.load('32.npy')))"
    status, _, error = check(capsys, write("import numpy", built=f"width == 32 and {load}"))
    assert (status, Path("out/report.json").exists()) == (2, False)
    assert re.search(r"resumed a run: 2.weight starts as it is in 32\.npy.*\{out\}", error), error


@pytest.mark.slow
def test_run_that_resumes_its_optimizer_is_an_error(here, capsys):
    built = """
for p in model.parameters():
    optimizer.state[p] = dict(step=torch.tensor(500.0), exp_avg=p.data * 0, exp_avg_sq=p.data**2)
"""
    status, _, error = check(capsys, write(built=built))
    assert (status, "resumed a run: its optimizer" in error, len(calls())) == (2, True, 1), error


@pytest.mark.slow
def test_pretrained_table_and_a_checkpoint_that_is_only_read_are_no_resume(here, capsys):
    torch.save(starting_weights(32, seed=1337), "same-seed.pt")
    torch.save(torch.randn(64, 8), "table.pt")
    built = """
torch.load("same-seed.pt")
model.table = nn.Parameter(torch.load("table.pt"))
optimizer.add_param_group(dict(params=[model.table], lr=0.1))
model.register_forward_pre_hook(lambda model, x: x[0] + model.table.mean(0))
"""
    status, out, error = check(capsys, write(built=built))
    assert status != 2, error
    assert "Loaded from a file, not initialized: table." in out


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("1 / 0", "", "crashed with exit status 1.*ZeroDivisionError"),
        pytest.param(
            "",
            "step == 2 and 1 / 0",
            "crashed with exit status 1.*ZeroDivisionError",
            marks=pytest.mark.slow,
        ),
        ("os.kill(os.getpid(), 9)", "", "killed by signal 9"),
        pytest.param(
            "import torch; sys.exit()",
            "",
            "never updated a weight",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "width = 32", "", "ignores {width}.* at 32 and at 256", marks=pytest.mark.slow
        ),
    ],
)
def test_script_that_gives_no_record_is_explained(before, after, message, here, capsys):
    status, _, error = check(capsys, write(before, after))
    assert status == 2
    assert re.search(message, error, re.DOTALL), error
    assert "starting at" in error


def test_script_that_hangs_is_killed_though_it_ignores_signals(here, capsys):
    command = write("import signal; signal.signal(15, signal.SIG_IGN); time.sleep(600)")
    status, _, error = check(capsys, command, "--timeout", 3)
    assert (status, alive([pid for _, pid in calls()])) == (2, [])
    assert re.search("in 3 s.*--timeout.*starting at 32", error, re.DOTALL)


def test_script_that_escapes_the_watcher_is_stopped_before_it_trains(here, capsys):
    status, _, error = check(capsys, ["env", "PYTHONPATH=src", *write(after="time.sleep(1)")])
    assert (status, Path("checkpoint.pt").exists()) == (2, False)
    assert "PYTHONPATH=src:$PYTHONPATH" in error


@pytest.mark.slow
def test_script_that_imports_torch_while_mupkit_is_held_up_counts_as_watched(
    here, capsys, monkeypatch
):
    list_processes = psutil.process_iter

    def after_the_import():
        deadline = time.monotonic() + 120
        while not Path("imported").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return list_processes()

    monkeypatch.setattr(psutil, "process_iter", after_the_import)
    command = write("import torch; open('imported', 'w'); time.sleep(1); sys.exit(7)")
    assert "crashed with exit status 7" in check(capsys, command)[2]


def test_environments_own_sitecustomize_still_runs(here, capsys, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('the site has a say')")
    monkeypatch.setenv("PYTHONPATH", "site")
    assert "the site has a say" in check(capsys, write("1 / 0"))[2]


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM]
)
def test_interrupt_keeps_the_finished_sizes_and_no_lock_and_resume_repeats_none(
    number, here, capsys
):
    command = write("""
os.open("lock", os.O_CREAT | os.O_EXCL)
while width == 256 and os.path.exists("hang"):
    time.sleep(0.1)
os.remove("lock")
""")
    Path("hang").touch()
    flags = ["--widths", "32", "256", "--seeds", "1", "--out", "out", "--", *command]
    # A shell ignores Ctrl-C for its background jobs, and their children inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    script = ROOT / "scripts/coord_check.py"
    with subprocess.Popen([sys.executable, script, *flags], preexec_fn=heed) as job:
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            if Path("calls").exists() and len(calls()) == 2 and Path("lock").exists():
                break
            time.sleep(0.1)
        job.send_signal(number)
    assert (job.returncode, alive([pid for _, pid in calls()])) == (130, [])
    assert mupkit.Report.load("out").settings["widths"] == [32]
    assert not Path("lock").exists()
    if number == signal.SIGTERM:
        return
    Path("hang").unlink()
    for _ in range(2):
        status, out, _ = check(capsys, command, "--resume")
        assert (status, [width for width, _ in calls()]) == (0, [32, 256, 256])
    assert "2 runs were not repeated" in out
    check(capsys, command)
    assert [width for width, _ in calls()][3:] == [32, 256]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--widths 32 64 -- python train.py", "has no {width}"),
        ("--widths 32 -- python {width}", "two or more"),
        ("--widths 32 64 --", "Give the training command"),
        ("--widths 32 64 -- python {width} {depth}", "give --depths"),
        ("--depths 2 4 -- python {width} {depth}", "give --widths"),
        ("--widths 32 64 --lr 0.1 -- python {width}", "--lr has no effect"),
        ("--widths 32 64 -- no-such-program {width}", "Cannot run no-such-program"),
        ("--widths 32 64 --timeout 5", "is for a training command"),
        ("--widths 32 64 --template a.yml", "is for a training command"),
        ("--records . --widths 32 64", "--widths has no effect"),
        ("--records . --resume", "--resume has no effect"),
        ("--records .", "holds no record"),
        ("--records absent", "is not a folder"),
    ],
)
def test_bad_input_is_named(words, message, here, capsys):
    status, _, error = run(capsys, "check", *words.split())
    assert (status, message in error) == (2, True), error


@pytest.mark.slow
def test_depths_go_to_the_command(here, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-m", "zoo.script", "decay grows in the blocks", "flat"]
    flags = ["--depths", 2, 16, "--seeds", 1, "--out", "out"]
    assert run(capsys, "check", *flags, "--", *command, "--size={depth}")[0] == 1
    assert causes(mupkit.Report.load("out")) == ["weight-decay"]
    assert json.loads(Path("out/report.json").read_text())["settings"]["depths"] == [2, 16]


@pytest.mark.slow
def test_widths_and_depths_go_to_one_command(here, capsys):
    Path("train.py").write_text(
        "import sys, torch\n"
        f"sys.path.append({str(ROOT)!r})\n"
        "from zoo import deep, plain, script\n"
        "model = deep.plain(deep.Listed, *map(int, sys.argv[1:]))\n"
        "script.train(model, torch.optim.AdamW(model.parameters()), None, plain.labelled(64, 12))"
    )
    flags = ["--widths", 32, 128, "--depths", 2, 8, "--seeds", 1, "--out", "out"]
    command = [sys.executable, "train.py", "{width}", "{depth}"]
    status, out, _ = run(capsys, "check", *flags, "--embedding-lr-exponent", -0.5, "--", *command)
    is_named = "4 times too large at width 128" in out
    assert (status, is_named, "depth^+0.0" in out) == (1, True, True), out
    assert "This is the standard parametrization (SP)" in out
    assert mupkit.Report.load("out").settings["embedding_lr_exponent"] == -0.5


@pytest.mark.slow
def test_quick_check_of_a_command_leaves_out_the_widest_size_and_the_seeds(here, capsys):
    command = write()
    flags = "--quick", "--widths", 32, 64, 128, 4096, "--seeds", 3
    status, out, _ = check(capsys, command, *flags)
    assert status == 0, out
    assert [width for width, _ in calls()] == [32, 64, 128]
    assert "width 4096" in out


def test_seeds_are_added_only_while_the_evidence_is_thin(here, capsys):
    flags = "check", "--widths", 32, 256, "--out", "out", "--"
    status, out, _ = run(capsys, *flags, *write())
    assert (status, [width for width, _ in calls()]) == (0, [32, 256])
    assert "The verdict was clear from one seed" in out
    Path("calls").unlink()
    # So slight a fault might be a term that fades.
    Path("train.py").write_text(
        Path("train.py").read_text().replace("32 / width", "(32 / width) ** 0.75")
    )
    status, out, _ = run(capsys, *flags, sys.executable, "train.py", "{width}")
    assert (status, len(calls()), "clear from one seed" in out) == (1, 6, False)


# A CPU's build of torch has the class, and cannot make one.
IN_A_GRAPH = """if step == {step}:
        torch.cuda.CUDAGraph.capture_begin(None)
        torch.cuda.CUDAGraph.capture_end(None)
        torch.cuda.CUDAGraph.replay(None)"""


def test_check_ends_where_the_loop_goes_on_in_a_cuda_graph(here, capsys):
    built = "assert torch.cuda.make_graphed_callables(model, ()) is model"
    status, out, _ = check(capsys, write(built=built, after=IN_A_GRAPH.format(step=2)))
    assert (status, "The loop went on in a CUDA graph, after step 2." in out) == (0, True), out
    status, _, error = check(capsys, write(after=IN_A_GRAPH.format(step=0)))
    assert (status, "Turn its graphs off" in error) == (2, True), error


# With no scheduler object: a warm-up, and then a floor that all groups share.
BY_HAND = "peaks = [group['lr'] / 20 for group in optimizer.param_groups]"
FLOORED = """for group, peak in zip(optimizer.param_groups, peaks):
        group["lr"] = max(peak * min((step + 1) / 5, 0.9 ** (step - 4)), {floor})"""


def by_hand(floor):
    command = write(built=BY_HAND, after=FLOORED.format(floor=floor))
    lines = Path("train.py").read_text().splitlines()
    Path("train.py").write_text("\n".join(line for line in lines if "scheduler" not in line))
    return command


FLOOR = "1e-4 * (step > 8)"


@pytest.mark.slow
def test_schedule_by_hand_is_named_as_unseen_beside_the_verdict(here, capsys):
    status, output = check(capsys, by_hand(FLOOR))[:2]
    beside = output.split("Verdict: pass\n")[1].splitlines()[0]
    assert status == 0
    assert beside.startswith("Not seen: The schedule after step 3")
    assert "--schedule-steps" in beside


def test_schedule_by_hand_is_followed_to_its_floor(here, capsys):
    check(capsys, by_hand(FLOOR), "--schedule-steps", 45, "--target-width", 512)
    report = mupkit.Report.load("out")
    assert (causes(report), report.unseen) == (["scheduler"], [])
    assert report.settings["target_width"] == 512


@pytest.mark.slow
def test_sound_schedule_by_hand_is_followed_to_the_loops_end(here, capsys):
    assert check(capsys, by_hand("peak / 10"), "--schedule-steps", 1000)[0] == 0
    report = mupkit.Report.load("out")
    assert "The schedule was audited over 49 steps." in report.notes
    assert report.unseen == []
    assert not Path("checkpoint.pt").exists()


@pytest.mark.parametrize(
    "line", ["rm -rf runs/", "mv runs old", "touch model.pt; mv model.pt runs"]
)
def test_shell_is_stopped_before_it_takes_an_old_file(line, here, capsys):
    Path("runs").mkdir()
    Path("runs/model.pt").write_text("a month of work")
    Path("run.sh").write_text(f"{line}\necho gone > runs/model.pt\n")
    status, _, error = check(capsys, ["sh", "run.sh", "{width}"])
    assert (status, "on runs/model.pt, which existed" in error) == (2, True), error
    assert Path("runs/model.pt").read_text() == "a month of work"


def test_forked_script_is_stopped_before_its_shell_takes_an_old_file(here, capsys):
    Path("model.pt").write_text("a month of work")
    status, _, error = check(capsys, write(built="os.system('rm model.pt')"))
    assert (status, "called rm on model.pt" in error) == (2, True), error
    assert "what the command's shell wrote" in error
    assert Path("model.pt").read_text() == "a month of work"


def test_shell_may_clear_its_own_files_and_caches_and_the_report_says_that_it_ran(here, capsys):
    Path("cache").mkdir()
    Path("cache/kernel.o").touch()
    lines = "set -e; rm -rf absent logs cache; mkdir logs; date > new; mv new logs"
    Path("run.sh").write_text(f'{lines}\n{shlex.join(write()[:2])} "$1"\n')
    status, out, error = check(capsys, ["sh", "run.sh", "{width}"])
    assert status == 0, out + error
    assert (Path("logs/new").exists(), Path("cache").exists()) == (True, False)
    assert "what the command's shell wrote" in mupkit.Report.load("out").notes[-1]
