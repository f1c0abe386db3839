#!/usr/bin/env bash
# Install mupkit without extras into a new environment, from the wheel and then from the last
# commit's git URL, and use it outside the checkout. The wheel walks the tutorial. To keep CI short,
# the git install runs one check, and walks the tutorial too only with the argument `all`.
set -euo pipefail
[[ $* =~ ^(all)?$ ]] || { echo "usage: $0 [all]" >&2; exit 2; }
# Without bytecode, each of the tutorial's trials would compile torch again.
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

walk_tutorial() (
    mkdir "$1"
    cd "$1"
    "$scratch/env/bin/python" "$root/scripts/walk_page.py" "$root/docs/tutorial.md"
)

"$root/.venv/bin/python" -m build --outdir dist "$root" > build.log 2>&1 || { cat build.log; exit 1; }
"${PYTHON:-python3}" -m venv env
install=(env/bin/python -m pip install --quiet --no-compile --constraint "$root/constraints.txt")
"${install[@]}" torch==2.13.0

"${install[@]}" dist/*.whl
test -f env/lib/*/site-packages/mupkit/py.typed
env/bin/mupkit check --quick --out from-wheel
test -s from-wheel/coord_check.html
walk_tutorial wheel-tutorial

env/bin/python -m pip uninstall --quiet --yes mupkit
"${install[@]}" "git+file://$root"
# The example has a fault, which only a watcher that got into its process can find.
example=(env/bin/python "$root/examples/train.py" '--width={width}')
status=0
env/bin/mupkit check --widths 64 128 --seeds 1 --out from-git -- "${example[@]}" || status=$?
test "$status" -eq 1
grep --quiet scheduler from-git/coord_check.html
if [ "$*" = all ]; then
    walk_tutorial git-tutorial
fi
