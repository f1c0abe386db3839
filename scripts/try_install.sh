#!/usr/bin/env bash
# Install mupkit without extras into a new environment, from the wheel and then from the last
# commit's git URL, and run a check outside the checkout each time.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$root/.venv/bin/python" -m build --outdir dist "$root" > build.log 2>&1 || { cat build.log; exit 1; }
"${PYTHON:-python3}" -m venv env
install=(env/bin/python -m pip install --quiet --no-compile --constraint "$root/constraints.txt")
"${install[@]}" torch==2.13.0

"${install[@]}" dist/*.whl
test -f env/lib/*/site-packages/mupkit/py.typed
env/bin/mupkit check --quick --out from-wheel
test -s from-wheel/coord_check.html

env/bin/python -m pip uninstall --quiet --yes mupkit
"${install[@]}" "git+file://$root"
# The example has a fault, which only a watcher that got into its process can find.
example=(env/bin/python "$root/examples/train.py" '--width={width}')
status=0
env/bin/mupkit check --widths 64 128 --seeds 1 --out from-git -- "${example[@]}" || status=$?
test "$status" -eq 1
grep --quiet scheduler from-git/coord_check.html
