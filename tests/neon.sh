#!/usr/bin/env bash
# Builds the kernels for 64-bit Arm and tests them under emulation.
# On Debian: apt install g++-aarch64-linux-gnu qemu-user
set -euo pipefail
cd "$(dirname "$0")/.."
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

aarch64-linux-gnu-g++ -std=c++17 -O3 -Wno-psabi -pthread -Inative/tree \
  tests/forms.cpp native/tree/form*.cpp -o "$build/forms"
qemu-aarch64 -L /usr/aarch64-linux-gnu "$build/forms" | tee "$build/said"
grep -q "neon agrees" "$build/said"
