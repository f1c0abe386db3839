"""Stands for a training script: its loss is a known valley, and it fails when told to.

Its arguments are NAME=VALUE. A file `plan.json` lists, for a trial, what each attempt does.
"""

import json
import math
import os
import signal
import sys
import time

given = dict(word.split("=", 1) for word in sys.argv[1:])
if "config" in given:
    with open(given["config"]) as file:
        given |= json.load(file)
print("arguments:", given)
width, lr = int(given["width"]), float(given["lr"])

name = f"{width} {lr:g}"
with open("calls.jsonl", "a+") as file:
    file.seek(0)
    attempt = sum(json.loads(line)["name"] == name for line in file)
    is_empty = "out" in given and not os.listdir(given["out"])
    file.write(json.dumps({"name": name, "pid": os.getpid(), "empty": is_empty, **given}) + "\n")
plan = {}
if os.path.exists("plan.json"):
    with open("plan.json") as file:
        plan = json.load(file)
acts = plan.get(name, plan.get(str(width), plan.get("all", [])))
act = acts[attempt] if attempt < len(acts) else None

best = 0.004 * (width / 64) ** float(given.get("drift", 0))
loss = 2 + 8 / width + 0.03 * math.log2(lr / best) ** 2
loss += 0.03 * math.log2(float(given.get("gain", 2)) / 2) ** 2
loss += 1e-4 * math.sin(int(given.get("seed", 0)) + 1 / lr)
if "out" in given:
    with open(os.path.join(given["out"], "checkpoint"), "w") as file:
        file.write(name)

if act == "silent":
    sys.exit()
if act == "hang":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # as one that saves on pre-emption
print("step 0: val loss 9.0", flush=True)
if act == "early":
    sys.exit()
if act == "crash":
    sys.exit("the disk is on fire")
if act == "killed":
    signal.raise_signal(signal.SIGKILL)
while act == "hang" and not os.path.exists("go"):
    time.sleep(0.05)
if act in ("nan", "nan and crash"):
    loss = math.nan
for step in range(1, 9):
    print(f"step {step}: val loss {loss + (8 - step) / 100:.6f}, took 3 ms")
if "out" in given:
    with open(os.path.join(given["out"], "metrics.json"), "w") as file:
        json.dump({"eval": {"loss": loss}}, file, indent=1)
sys.exit(act == "nan and crash")
