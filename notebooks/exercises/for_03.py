"""Solutions and hints for *Tools and many turns*."""

import workbench as wb
from workbench.course import Exercise


def two_calls(a, b, c):
    messages = []
    for expression in (f"{a}+{b}", f"{a + b}*{c}"):
        call = wb.ToolCall("calculator", {"expression": expression})
        result = wb.calculator(expression)
        messages += [wb.Message("assistant", tool_calls=(call,)), wb.Message("tool", result)]
    return [*messages, wb.Message("assistant", result)]


def _transcript(answer, *numbers):
    """Who says what. A call is shown by its value, so that any way to write a sum will do."""

    def said(message):
        calls = (f"{c.name} for {wb.calculator(**c.arguments)}" for c in message.tool_calls)
        return " and ".join(calls) or message.content

    return [f"{message.role}: {said(message)}" for message in answer(*numbers)]


def _results_from(role):
    return lambda *n: [
        wb.Message(role, m.content) if m.role == "tool" else m for m in two_calls(*n)
    ]


TWO_CALLS = Exercise(
    two_calls,
    lesson="SFT trains the three messages of the assistant, and neither of the results.",
    cases={
        "Return a list of wb.Message: a call and its result, twice, and then the answer alone. "
        "Each content is a string.": (12, 30, 4),
        "Build the expressions from the arguments.": (7, 8, 9),
    },
    mistakes={
        "The assistant says the tool's results, so the model would learn to make them up.": (
            _results_from("assistant")
        ),
        'The env gives a result in the role "tool", so a demonstration must too.': (
            _results_from("user")
        ),
        "It ends on the tool's result, so the model never learns to give the answer.": (
            lambda *n: two_calls(*n)[:-1]
        ),
        "The results are missing, so the model would learn to guess them.": (
            lambda *n: two_calls(*n)[::2]
        ),
        "That is one call. Ask for the sum first, and use its result in a second call.": (
            lambda *n: two_calls(*n)[2:]
        ),
    },
    observe=_transcript,
    observed="messages",
)


def net_push(replies, advantages, t):
    start = replies[0][: t + 1]
    return sum(a for reply, a in zip(replies, advantages, strict=True) if reply[: t + 1] == start)


_CALLS = [["calc", "6", "*", "7"], ["calc", "6", "+", "7"], ["calc", "6", "*", "1"], ["calc", "9"]]
_ADVANTAGES = [1.5, -0.75, -0.5, -0.25]
NET_PUSH = Exercise(
    net_push,
    lesson="What every reply shares gets no push. One reward for a whole episode still lands on "
    "the choices that set the replies apart.",
    cases={
        "Every reply begins with this token, so all of the advantages count.": (
            _CALLS,
            _ADVANTAGES,
            0,
        ),
        "Add up the advantages of the replies that agree up to and including token t.": (
            _CALLS,
            _ADVANTAGES,
            1,
        ),
        "A reply may be shorter than t. Compare slices.": (_CALLS, _ADVANTAGES, 2),
        "The second reply has a 7 here too, but after another past.": (_CALLS, _ADVANTAGES, 3),
    },
    mistakes={
        "That is the first reply's own push. Others that made the same choice add theirs.": (
            lambda replies, advantages, t: advantages[0]
        ),
        "You count replies that reached this point and then chose another token.": (
            lambda replies, advantages, t: net_push(replies, advantages, t - 1)
        ),
        "The first reply's own advantage counts too.": (
            lambda replies, advantages, t: net_push(replies, advantages, t) - advantages[0]
        ),
        "The same token after another past is another choice. Compare all that came before too.": (
            lambda replies, advantages, t: net_push([r[t:] for r in replies], advantages, 0)
        ),
    },
)
