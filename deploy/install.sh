#!/usr/bin/env bash
# Installs the checkout that `ray up` has copied to this host into ~/.warmstate/venv.
set -euo pipefail

source=~/.warmstate/source
venv=~/.warmstate/venv
python=${WARMSTATE_PYTHON:-python3}

fail() {
    echo "error: $HOSTNAME: $1" >&2
    exit 1
}

make_venv() {
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "$python is not Python 3.11 or newer; export WARMSTATE_PYTHON in ~/.bashrc to name another"
    "$python" -m venv --clear "$venv"
}

# In a copy, because setuptools would reuse whatever an earlier build left behind.
install_source() (
    copy=$(mktemp -d)
    trap 'rm -rf "$copy"' EXIT
    cp -a "$source/." "$copy"
    cd "$copy"
    "$venv/bin/python" -m pip install --quiet --constraint constraints.txt "$1"
)

hook='source ~/.warmstate/source/deploy/shell.sh'
target=.
if nvidia-smi --list-gpus &>/dev/null; then
    target='.[cuda]'
fi
version="$target $(cd "$source" && find . -type f -print0 | sort -z | xargs -0 sha256sum | sha256sum)"

"$venv/bin/python" -m pip --version &>/dev/null || make_venv
if ! grep -qsxF "$version" "$venv/installed"; then
    echo "Installing warmstate on $HOSTNAME"
    rm -f "$venv/installed"
    install_source "$target"
    echo "$version" >"$venv/installed"
fi
if ! compgen -G "$venv/lib/*/site-packages/warmstate/kernels/cpu/_native.*.so" >/dev/null; then
    echo "warning: $HOSTNAME: the C++ kernels were not built, so CPU ranks will be slow" >&2
    rm "$venv/installed" # try again next time
fi
grep -qsxF "$hook" ~/.bashrc || printf '\n%s\n' "$hook" >>~/.bashrc
