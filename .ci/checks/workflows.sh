#!/usr/bin/env bash
# Lints the GitHub Actions workflows, and their inline shell scripts.
source .ci/lib.sh
install_shellcheck
install_conda_packages actionlint actionlint=1.7.12

actionlint .github/workflows/*.yaml
echo "ok: actionlint $(actionlint --version | sed -n 1p) passes" .github/workflows/*.yaml
