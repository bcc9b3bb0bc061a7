#!/usr/bin/env bash
# Runs the tests of native/buffers under AddressSanitizer and UBSan (Linux, GCC).
# The instrumented module is built in a temporary folder; the installed one is left alone.
# PYTHON and CXX choose the tools, and arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-.venv/bin/python}
cxx=${CXX:-g++}
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

read -ra includes <<<"$("$python" -m pybind11 --includes)"
"$cxx" -std=c++17 -O1 -g1 -shared -fPIC -fvisibility=hidden -fno-omit-frame-pointer \
  -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS \
  "${includes[@]}" native/buffers/*.cpp -o "$build/buffers.so"

# Python is not instrumented, so the runtime is preloaded, with libstdc++ for exceptions.
# Leak checks are off because Python and torch keep memory until exit.
LD_PRELOAD="$("$cxx" -print-file-name=libasan.so) $("$cxx" -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
  "$python" - "$build/buffers.so" "$@" <<'PYTHON'
import importlib.util
import sys

import pytest

import workbench._native

spec = importlib.util.spec_from_file_location("workbench._native.buffers", sys.argv[1])
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
sys.modules[spec.name] = workbench._native.buffers = module

# A sanitizer reports on file descriptor 2 and aborts, so pytest must not capture that.
tests = ["tests/buffers", "tests/objectives/test_returns.py"]
status = pytest.main(["-q", "--capture=sys", *tests, *sys.argv[2:]])

from workbench.buffers import tensor_storage

assert tensor_storage.native.__file__ == sys.argv[1], "the tests used the ordinary module"
sys.exit(status)
PYTHON
