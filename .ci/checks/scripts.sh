#!/usr/bin/env bash
# Lints the shell and Python sources.
source .ci/lib.sh
install_shellcheck
install_pip_packages ruff==0.17.9 mypy==2.5.0

mapfile -t shell_files < <(git grep -lE '^#!.*\b(ba)?sh$|^# shellcheck shell=' -- ':!*.md' ':!*.rs')
shellcheck --external-sources "${shell_files[@]}"

mapfile -t python_files < <(git ls-files '*.py')
ruff check --no-cache "${python_files[@]}"
ruff format --no-cache --check "${python_files[@]}"
for directory in $(dirname "${python_files[@]}" | sort -u); do
    mypy --strict --cache-dir "$TEMP_DIR/mypy" "$directory"/*.py
done
