"""A tool that runs the model's Python in Monty, a sandboxed interpreter."""

from importlib.util import find_spec

from workbench._base.arguments import as_count


class PythonTool:
    """A tool named ``python``, which runs code with no access to files, the network or the host.

    Each call has a new process, and so no variables from earlier calls. Monty knows a subset of
    Python and of its standard library.

    Args:
        seconds: How long the code may run. Keep it below the env's ``tool_timeout``.
        megabytes: How much memory the code may hold.

    Example:
        >>> PythonTool()("sum(range(101))")
        '5050'
    """

    def __init__(self, seconds: float = 5.0, megabytes: int = 100) -> None:
        if not find_spec("pydantic_monty"):
            raise ImportError("PythonTool needs pydantic-monty: pip install pydantic-monty.")
        if not 0 < seconds < float("inf"):
            raise ValueError(f"seconds must be finite and over 0, not {seconds}.")
        self.seconds, self.megabytes = seconds, as_count(megabytes, "megabytes")
        self.__name__ = "python"  # The model is shown this name and this description.
        self.__doc__ = "Run a Python script, and get what it prints and its last line's value."

    def __call__(self, code: str) -> str:
        import pydantic_monty as monty

        printed = monty.CollectString()
        limits = monty.ResourceLimits(
            max_feed_duration_secs=self.seconds,
            max_total_sleep_secs=self.seconds,
            max_memory=self.megabytes * 10**6,
        )
        try:
            with monty.Monty() as pool, pool.checkout(limits=limits) as session:
                value = session.feed_run(code, print_callback=printed)
                # A small value can have a vast repr, so that is made under the limits too.
                shown = "" if value is None else session.feed_run("f'{v!r}'", inputs={"v": value})
        except monty.MontyError as error:
            cause = error.exception()
            if isinstance(cause, TimeoutError):  # Monty's message differs from run to run.
                cause = TimeoutError(f"the code took longer than {self.seconds:g} seconds")
            return f"Error: {type(cause).__name__}: {cause}\n{printed.output}".rstrip()
        return (printed.output + shown).rstrip() or "The code printed nothing."
