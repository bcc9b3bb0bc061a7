import asyncio
import io
import pickle
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from mcp import Client, types
from mcp.server import Server

import workbench as wb
from tests.envs.chat.test_tools import results, tagged
from tests.tiny import tiny_policy
from workbench.envs.chat.mcp import MCPTools
from workbench.envs.chat.sandbox import PythonTool

SERVER = [sys.executable, Path(__file__).with_name("mcp_server.py")]


def ran(*scripts, **limits):
    calls = [tagged("python", code=code) for code in scripts]
    return [said for (said,) in results(calls, [PythonTool(**limits)], tool_timeout=120)]


def test_the_model_gets_what_its_code_prints_and_its_last_value():
    scripts = ["x = 6\nprint('x is', x)\nx * 7", "import math\n[math.isqrt(17), 'a']", "y = 1", "0"]
    assert ran(*scripts) == ["x is 6\n42", "[4, 'a']", "The code printed nothing.", "0"]


def test_the_model_is_shown_the_code_argument_and_not_the_limits():
    tool = pickle.loads(pickle.dumps(PythonTool()))
    (schema,) = wb.ChatEnv(["a"], tools=[tool]).tools.schemas
    assert schema["function"]["name"] == "python"
    assert schema["function"]["description"].startswith("Run a Python script")
    assert list(schema["function"]["parameters"]["properties"]) == ["code"]


def test_a_busy_loop_and_a_long_sleep_end_in_a_message():
    for said in ran("while True: pass", "import time\ntime.sleep(9)", seconds=0.3):
        assert said == "Error: TimeoutError: the code took longer than 0.3 seconds"


def test_a_huge_allocation_ends_in_a_message_and_other_rows_go_on():
    doubling = "a = ['x' * 1000]\nfor _ in range(22): a = [a, a]\na"
    growing = "a = []\nwhile True: a.append('x' * 10**5 + str(len(a)))"
    *huge, fine = ran("'x' * 10**11", growing, doubling, "1 + 1", megabytes=20, seconds=60)
    assert all(said.startswith("Error: MemoryError") for said in huge), huge
    assert fine == "2"


def test_an_error_comes_with_what_was_printed_before_it():
    raised, unfinished = ran("print('so far')\n1 / 0", "def f(:")
    assert raised == "Error: ZeroDivisionError: division by zero\nso far"
    assert unfinished.startswith("Error: SyntaxError")


def test_code_sees_neither_files_nor_earlier_calls(tmp_path):
    (path := tmp_path / "note").write_text("private")
    tool = PythonTool()
    tool("x = 1")
    assert tool("x").startswith("Error: NameError")
    assert tool(f"open({str(path)!r}).read()").startswith("Error: PermissionError")


@pytest.fixture(scope="module")
def tools():
    with MCPTools(SERVER) as tools:
        yield tools


def test_the_model_is_shown_a_server_s_own_schemas(tools):
    add, *rest = (s["function"] for s in wb.ChatEnv(["a"], tools=tools).tools.schemas)
    assert [tool["name"] for tool in rest] == ["refuse", "hang", "pid", "crash"]
    assert add["description"] == "Add two numbers." and add["parameters"]["required"] == ["a"]
    assert {"type": "null"} in add["parameters"]["properties"]["b"]["anyOf"]


def test_a_server_s_results_and_errors_go_to_the_model(tools):
    calls = [tagged("add", a=2, b=3), tagged("refuse", city="Oz"), tagged("add", a="two")]
    calls.append(tagged("calculator", expression="6*7"))
    added, refused, mistyped, own = (said for (said,) in results(calls, [*tools, wb.calculator]))
    assert (added, own) == ("5", "42")
    assert refused.startswith("Error: ") and "no such city as Oz" in refused
    assert mistyped.startswith("Error: ") and "integer" in mistyped


def test_a_client_may_be_given_and_every_page_of_its_tools_is_read():
    async def listed(context, request):
        name, cursor = ("second", None) if request and request.cursor else ("first", "more")
        tool = types.Tool(name=name, input_schema={"type": "object"})
        return types.ListToolsResult(tools=[tool], next_cursor=cursor)

    with MCPTools(Client(Server("pages", on_list_tools=listed))) as tools:
        assert [tool.__name__ for tool in tools] == ["first", "second"]


def test_an_error_in_the_block_comes_out_as_it_is():
    with pytest.raises(KeyError, match="mine"), MCPTools(SERVER) as tools:
        ((pid,),) = results([tagged("pid")], tools)
        raise KeyError("mine")
    assert not psutil.pid_exists(int(pid))


def test_a_run_with_these_tools_trains_and_resumes(tools, tmp_path):
    def train(steps):
        env = wb.ChatEnv(["a"], 2, 1, tools=[next(iter(tools)), PythonTool()])
        env = env.append_transform(wb.Reward(lambda response: len(set(response))))
        policy = tiny_policy(inline_tools=True)
        trainer = wb.GRPOTrainer(policy, env, out=tmp_path, resume=True)
        return trainer.train(steps, progress=False)

    train(1)
    run = train(2)
    assert run.rollout_steps[-1] > 1 and '"name": "add"' in run.rollout(2)["text", "full"][0]


def test_the_session_outlives_a_call_that_hangs(tools):
    assert results([tagged("hang")], tools, tool_timeout=0.2) == [
        ["Error: hang took longer than 0.2 seconds"]
    ]
    assert results([tagged("add", a=1)], tools) == [["1"]]


def test_it_works_as_in_a_notebook_and_closing_ends_the_server(monkeypatch):
    async def cell():
        with MCPTools(SERVER) as tools:
            ((pid,),) = results([tagged("pid")], tools)
            assert psutil.pid_exists(int(pid))
        return int(pid), tools

    monkeypatch.setattr(sys, "stderr", io.StringIO())
    pid, tools = asyncio.run(cell())
    assert not psutil.pid_exists(pid)
    assert results([tagged("pid")], tools)[0][0].startswith("Error: ")


def test_a_server_that_dies_gives_errors_and_holds_nothing_up():
    with MCPTools(SERVER) as tools:
        for name in ("crash", "pid"):
            ((said,),) = results([tagged(name)], tools)
            assert said.startswith("Error: ") and "closed" in said.lower()


def test_python_exits_with_a_session_left_open():
    code = "import sys; from workbench.envs.chat.mcp import MCPTools; t = MCPTools(sys.argv[1:])"
    done = subprocess.run([sys.executable, "-c", code, *SERVER], capture_output=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, b"")


def test_bad_input_and_a_missing_library_name_the_fix(monkeypatch):
    with pytest.raises(ValueError, match="seconds"):
        PythonTool(seconds=0)
    with pytest.raises(TypeError, match="as a list"):
        MCPTools("python server.py")
    with pytest.raises(ConnectionError, match="could not list"):
        MCPTools([sys.executable, "-c", "pass"])
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ImportError, match="pip install pydantic-monty"):
        PythonTool()
    with pytest.raises(ImportError, match="pip install mcp"):
        MCPTools(SERVER)
