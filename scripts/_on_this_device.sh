# As _environment.sh, but it prefers a Python that has JAX already, as on a machine with a GPU.
has_jax='import importlib.util, sys; sys.exit(not importlib.util.find_spec("jax"))'
if [ -z "${PYTHON:-}" ] && python3 -c "$has_jax"; then PYTHON=python3; fi
source "$(dirname "${BASH_SOURCE[0]}")/_environment.sh"
"$python" scripts/packages.py
