#!/usr/bin/env bash
# Run the tests with each dependency at the lower bound that pyproject.toml gives. Arguments go to pytest.
set -euo pipefail

cd "$(dirname "$0")/../.."
venv=${VENV:-.venv-lowest}
"${PYTHON:-python3}" -m venv --clear "$venv"

"$venv/bin/python" - >"$venv/lowest.txt" <<'PY'
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["eval"]:
    print(requirement.split(",")[0].replace(">=", "=="))
PY

"$venv/bin/pip" install --quiet --no-compile -r "$venv/lowest.txt" --editable ".[eval,dev]"
cat "$venv/lowest.txt"
"$venv/bin/python" -m pytest "$@"
