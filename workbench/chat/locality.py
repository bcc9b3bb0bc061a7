"""Leaving the middle of a long conversation out, where a template's source shows that it is safe.

A template is local if it has one loop over the messages, whose passes keep no state and see only
their own message, its neighbours and the conversation's two ends. The text after a reply is then
the same whatever lies further back. Anything that is not known to be harmless counts against it.
"""

from collections.abc import Iterable
from functools import cache
from itertools import pairwise

from jinja2 import Environment, TemplateSyntaxError, nodes

from workbench.chat.history import History

_JINJA = Environment(extensions=["jinja2.ext.loopcontrols"])
# The only uses of a list of the messages, and of the loop over one.
_ANYWHERE = ("{0}[0]", "{0}[-1]", "{0} | length != 0", "{0} | length > 0")
_IN_LOOP = (
    *("loop.first", "loop.last", "loop.index0 == 0", "loop.previtem", "loop.nextitem"),
    *("{0}[loop.index0 - 1]", "{0}[loop.index0 + 1]"),
)
# The sandbox lets nothing else change, but for the iterators that some filters return.
_STATEFUL = ("namespace", "cycler", "joiner", "lipsum", "self")
_EAGER_FILTERS = ("default", "join", "length", "safe", "string", "tojson", "trim")


def reach(source: str) -> int | None:
    """How many of the first messages a local template may single out. None if it is not local."""
    try:
        tree = _JINJA.parse(source)
    except TemplateSyntaxError:  # It may use a tag that transformers adds.
        return None
    lists, loops, count = {"messages"}, [], 1

    def is_list(node: nodes.Node) -> bool:
        nonlocal count
        count += (is_sliced := _is_any(node, ["{0}[1:]"], lists))
        return is_sliced or _is_any(node, ["{0}"], lists)

    def declare(statements: list[nodes.Node]) -> None:
        """Take the loop and the lists' other names out of the top level, and leave the rest."""
        for node in list(statements):
            match node:
                case nodes.If():
                    for part in (node.body, node.elif_, node.else_):
                        declare(part)  # type: ignore[arg-type]
                case nodes.Assign(target=nodes.Name(name=name)) if is_list(node.node):
                    lists.add(name)
                    statements[:] = (other for other in statements if other is not node)
                case nodes.For(test=None, recursive=False, else_=[]) if is_list(node.iter):
                    loops.append(node)
                    statements[:] = (other for other in statements if other is not node)

    def is_local(node: nodes.Node, in_loop: bool, over: set[str] | None) -> bool:
        """``over`` is None unless ``loop`` means the loop over the messages. It names that list."""
        if _is_any(node, _ANYWHERE, lists) or (over and _is_any(node, _IN_LOOP, over)):
            return True
        match node:
            case nodes.Name(name=name):
                return name not in (*lists, *_STATEFUL) and not (over and name == "loop")
            case nodes.Filter(name=name) if name not in _EAGER_FILTERS and not in_loop:
                return False
            case nodes.Break() | nodes.Block() if over or not in_loop:
                return False
            case nodes.For():
                outside = node.iter_child_nodes(exclude=("body",))
                return all(is_local(child, in_loop, over) for child in outside) and all(
                    is_local(child, in_loop, None) for child in node.body
                )
        return all(is_local(child, in_loop, over) for child in node.iter_child_nodes())

    declare(tree.body)
    if len(loops) != 1 or not is_local(tree, False, None):
        return None
    (loop,) = loops
    # A loop over a slice has no name for its list, so its index says nothing about any other.
    over = {loop.iter.name if isinstance(loop.iter, nodes.Name) else "none"}
    return count if all(is_local(node, True, over) for node in (loop.target, *loop.body)) else None


def abridged(history: History, messages: History, head: int) -> History:
    """``history``, which ends with a reply that ``messages`` follow, less whole turns inside it.

    The first ``head`` messages stay, and so does everything from an earlier reply on.
    """
    whole, inside = history.messages, range(head, len(history) - 2)
    start, stop = (
        next((n for n in order if whole[n].role == "assistant"), 0)
        for order in (inside, reversed(inside))
    )
    tail = (*whole[stop:], *messages)
    # A call with no id is named after its place, and a stray result is tied to an earlier call.
    if any(not call.id for message in tail for call in message.tool_calls) or any(
        b.role == "tool" and a.role != "tool" and not a.tool_calls for a, b in pairwise(tail)
    ):
        return history
    return History(whole[:start] + whole[stop:], history.tools)


def _is_any(node: nodes.Node, patterns: Iterable[str], names: set[str]) -> bool:
    return any(node == _parsed(pattern.format(name)) for pattern in patterns for name in names)


@cache
def _parsed(expression: str) -> nodes.Node | None:
    return _JINJA.parse("{{ " + expression + " }}").find(nodes.Expr)
