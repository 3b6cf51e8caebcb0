#!/usr/bin/env bash
# Install a wheel, then the last commit by its git URL, into a new environment, and use each.
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
unset PYTHONPATH
venv=${INSTALL_VENV:-$work_directory/env}
"${PYTHON:-python3}" -m venv "$venv"
# Run outside the checkout, so that only the installed package can be imported.
cd "$work_directory"
PATH=$venv/bin:$PATH

check_install() {
    local name=$1 requirement=$2 package
    pip install --quiet -c "$root/constraints.txt" "$requirement"

    toxprune --version | grep -E '^toxprune [0-9]+\.[0-9]+'
    _TOXPRUNE_COMPLETE=complete_bash COMP_WORDS="toxprune pr" COMP_CWORD=1 toxprune | grep -x prune
    package=$(python -c 'import toxprune_surgery as t; print(t.__path__[0])')
    git -C "$root/toxprune_surgery" ls-tree -r --name-only HEAD data | (cd "$package" && xargs ls py.typed)

    toxprune prune openai-community/gpt2 --wordlist builtin:en --output "$name-pruned" --json |
        python -c 'import json, sys; assert json.load(sys.stdin)["removed"], "nothing was removed"'
    toxprune verify "$name-pruned" --level files
    echo "$name: installs and prunes GPT-2"
}

pip wheel --quiet --no-deps --wheel-dir dist "$root"
check_install wheel dist/*.whl
# The dependencies stay, because unpacking torch is most of the time.
pip uninstall --quiet --yes toxprune
check_install git "git+file://$root"
pip uninstall --quiet --yes toxprune
