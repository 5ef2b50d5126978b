#!/usr/bin/env bash
# Installs a wheel, an sdist or a git URL into a clean environment, and runs the self-check and a
# short example there, outside the checkout. Usage: tests/check_install.sh PATH_OR_URL
set -euo pipefail
source="${1:?name a wheel, an sdist or a git+file:// URL}"
[[ "$source" == *://* ]] || source=$(realpath -e "$source")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cp -r "$(dirname "$0")/../examples" "$folder"
cd "$folder"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv environment
environment/bin/pip install --quiet --no-compile "$source"
environment/bin/pip install --quiet --no-compile "jaxconv[examples]"  # only adds the extras
environment/bin/python -m jaxconv info | tee info.txt
grep -q "group norm: ok" info.txt
test -s environment/lib/*/site-packages/jaxconv-*.dist-info/licenses/THIRD_PARTY_NOTICES.txt
environment/bin/python examples/denoise.py --steps 10 --plain-steps 2 --width 4 --crop 16
test -s denoised.png
