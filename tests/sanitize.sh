#!/usr/bin/env bash
# Runs the tests of native/ under AddressSanitizer and UBSan (Linux, GCC).
# The instrumented modules are built in a temporary folder; the installed ones are left alone.
# PYTHON and CXX choose the tools, and arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
cxx=${CXX:-g++}
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

# Unoptimised code builds faster, and keeps every access for the sanitizers to check.
read -ra includes <<<"$("$python" -m pybind11 --includes)"
builds=()
for module in buffers tree; do
  "$cxx" -std=c++17 -O0 -g1 -shared -fPIC -fvisibility=hidden -pthread \
    -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS \
    "${includes[@]}" native/$module/*.cpp -o "$build/$module.so" &
  builds+=($!)
done
for pid in "${builds[@]}"; do wait "$pid"; done

# Python is not instrumented, so the runtime is preloaded, with libstdc++ for exceptions.
# Leak checks are off because Python and torch keep memory until exit.
LD_PRELOAD="$("$cxx" -print-file-name=libasan.so) $("$cxx" -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:malloc_context_size=2 UBSAN_OPTIONS=print_stacktrace=1 \
  "$python" - "$build" "$@" <<'PYTHON'
import importlib.util
import sys
from pathlib import Path

import pytest

import workbench._native

for path in Path(sys.argv[1]).glob("*.so"):
    name = f"workbench._native.{path.stem}"
    assert name not in sys.modules, "the ordinary module is already in use"
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    setattr(workbench._native, path.stem, module)

# The tests left out load transformers or TorchRL, compile or start Python, which is slow here.
tests = ["tests/buffers", "tests/objectives/test_returns.py", "tests/wrappers/tree/test_native.py"]
tests += ["--ignore=tests/buffers/test_episodes.py", "-k", "not (torchrl or graph_break or a_kill)"]
# A sanitizer reports on file descriptor 2 and aborts, so pytest must not capture that.
status = pytest.main(["-q", "--capture=sys", *tests, *sys.argv[2:]])

ordinary = str(Path("workbench", "_native"))
assert ordinary not in Path("/proc/self/maps").read_text(), "a test used an ordinary module"
sys.exit(status)
PYTHON
