# Sourced by the other scripts. Moves to the repository's root, and sets $python.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# ensure_venv FOLDER PYTHON REQUIREMENTS: makes the environment, unless it has these already.
ensure_venv() {
    cmp -s "$3" "$1/installed.txt" && return
    echo "Installing $3 into $1." >&2
    [ -x "$1/bin/python" ] || "$2" -m venv "$1"
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check -r "$3" -e . >&2
    cp "$3" "$1/installed.txt"
}

# PYTHON names an environment of your own, such as one with the cuda or tpu extra.
python=${PYTHON:-$PWD/.venv/bin/python}
[ -n "${PYTHON:-}" ] || ensure_venv .venv python3 requirements/dev.txt
