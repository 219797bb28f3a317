#!/usr/bin/env bash
# Builds an sdist, a wheel from that, and serves a model from the wheel outside the checkout.
# Arguments go to the build.
set -euo pipefail
work=$(mktemp -d)
trap 'kill "${server:-}" 2>/dev/null || true; rm -rf "$work"' EXIT

TMPDIR=$work CCACHE_BASEDIR=$work python -m build --outdir "$work/dist" "$@" . \
  >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
cd "$work"
python -m venv venv
venv/bin/pip install --quiet dist/*.whl

megabytes=$(du -sm venv | cut -f1)
echo "The installed venv takes $megabytes MB."
test "$megabytes" -lt 300

exec 3< <(exec venv/bin/tokenmill serve HuggingFaceTB/SmolLM2-135M-Instruct --port 0)
server=$!
read -r -t 300 _ _ _ url <&3
curl --silent --fail "$url/v1/completions" -d '{"prompt": "One, two, three,", "temperature": 0}' |
  grep -q '"text":" four'
echo "The wheel serves."
