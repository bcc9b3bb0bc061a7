"""Every example in the package's docstrings runs, and gives the output that it shows."""

import ast
import doctest
import importlib
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import workbench as wb
from tests.tiny import tiny_policy
from tests.training.setups import make_env

PACKAGE = Path(wb.__file__).parent
SOURCES = {path: path.read_text("utf-8") for path in sorted(PACKAGE.rglob("*.py"))}


def docstrings():
    """Those with an example. They are read from the source, so that collecting imports nothing."""
    for path, source in SOURCES.items():
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(source)) if ">>> " in source else ():
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                text = ast.get_docstring(node) or ""
                if ">>> " in text:
                    yield pytest.param(module, text, id=getattr(node, "name", module))


DOCSTRINGS = list(docstrings())


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """What an example may take for granted, beside the names of its own module."""
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE.parent))  # For Ray's actors.
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.chdir(tmp_path)
    policy = tiny_policy(max_new_tokens=2, inline_tools=True)
    return {
        **{name: getattr(wb, name) for name in wb.__all__},
        "wb": wb,
        "torch": torch,
        "TensorDict": TensorDict,
        "policy": policy,
        "env": make_env(group_size=2, prompts_per_batch=2),
        "optimizer": torch.optim.AdamW(policy.parameters()),
        "load_judge": lambda: lambda response: [float(len(each)) for each in response],
    }


class ShownOutput(doctest.OutputChecker):
    """An example that shows no output may have any, as a cell of a notebook does."""

    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags)


def failures(text, names):
    test, report = doctest.DocTestParser().get_doctest(text, names, "example", None, 0), []
    runner = doctest.DocTestRunner(ShownOutput(), verbose=False, optionflags=doctest.ELLIPSIS)
    assert runner.run(test, out=report.append).attempted == len(test.examples) > 0
    return "".join(report)


@pytest.mark.parametrize(("module", "text"), DOCSTRINGS)
def test_an_example_runs(module, text, namespace, request):
    if "trl." in text:
        importlib.import_module("trl.rewards")
        namespace["trl"] = importlib.import_module("trl")
    if "wb.Ray" in text or "RolloutWorkers" in text:
        wb.start_ray(num_cpus=2, num_gpus=0, object_store_memory=100 << 20)
        request.addfinalizer(importlib.import_module("ray").shutdown)
    report = failures(text, vars(importlib.import_module(module)) | namespace)
    assert not report, report


def test_no_example_is_missed():
    found = sum(each.values[1].count(">>> ") for each in DOCSTRINGS)
    assert found == sum(source.count(">>> ") for source in SOURCES.values()) > 0


def test_a_wrong_output_or_an_error_is_reported():
    assert "Expected:\n    3\nGot:\n    2" in failures(">>> 1 + 1\n3", {})
    assert "NameError" in failures(">>> unknown", {})
