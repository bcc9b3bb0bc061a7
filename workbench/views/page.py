"""What all views share: escaping, the style sheet, and displaying in a notebook or a terminal."""

import html
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

# Control characters, those that reorder text, and lone surrogates, which no encoding can hold.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# Text takes the page's colour and every fill is translucent, so any theme works.
_STYLE = """
.wb{font:13px/1.5 var(--jp-ui-font-family,system-ui,sans-serif);max-width:1000px;color:inherit}
.wb .dim{opacity:.68}
.wb .bare{display:none} /* Words for a page that has lost its style sheet. */
.wb .bar{display:flex;flex-wrap:wrap;gap:2px 16px;align-items:center;margin:4px 0}
.wb .bar>.end{margin-left:auto}
.wb .ramp{display:inline-block;width:110px;height:10px;margin:0 6px;border-radius:5px;
 box-shadow:inset 0 0 0 1px #8884}
.wb .card{border:1px solid #8884;border-radius:8px;margin:8px 0;overflow:hidden}
.wb .card>.bar{margin:0;padding:5px 12px;background:#8881}
.wb .line{display:flex;gap:12px;align-items:baseline;padding:4px 12px;border-top:1px solid #8883}
.wb .side{flex:0 0 auto;min-width:112px;font-size:12px;white-space:nowrap}
.wb .facts{flex:0 1 auto;max-width:25%;font-size:12px;text-align:right;overflow-wrap:anywhere}
.wb .facts>span{display:block}
.wb .facts>.bare,.wb .drawn:has(svg)+.instead{display:none}
.wb .drawn:has(svg){display:block!important;overflow-x:auto}
.wb .text{flex:1;min-width:0;max-height:32em;overflow-y:auto;white-space:pre-wrap;
 overflow-wrap:anywhere;font:13px/1.75 var(--jp-code-font-family,ui-monospace,monospace)!important}
.wb .text span{padding:2px 0;border-radius:3px;color:color-mix(in srgb,currentColor 62%,#0000)}
.wb .text span.on{color:inherit;box-shadow:inset -1px 0 #8886,inset 0 -1px #8884}
.wb .text span:empty{padding:2px 3px}
.wb .text span:hover{outline:1px solid;outline-offset:-1px}
.wb .text i::before{content:"↵";font-style:normal;opacity:.5}
.wb summary{cursor:pointer;font:12px/1.75 var(--jp-ui-font-family,system-ui,sans-serif);opacity:.68}
.wb .chip{padding:1px 6px;border-radius:4px}
.wb .fault{margin:6px 0;padding:5px 12px;border-left:3px solid #f58220;background:#f582201c}
.wb .pair{display:grid;grid-template-columns:1fr 1fr;gap:12px}
.wb .pair>*{min-width:0}
.wb .prompt{padding:6px 12px;background:#8881;border-bottom:1px solid #8883}
.wb .prompt summary{font-size:13px;opacity:1}
.wb .tree,.wb .tree ul{list-style:none!important;margin:0!important;padding:0!important}
/* An untrusted output loses its variables, but still gets another output's style sheet. */
.wb .card>.tree{padding:12px 12px 6px!important;overflow-x:auto;--own:2px;--rest:1px;--fill:0%}
.wb .tree li{position:relative}
.wb .tree li li{padding-left:30px}
.wb .tree li li::before,.wb .tree li li:not(:last-child)::after{content:"";position:absolute;
 box-sizing:border-box;top:-6px;border:0 solid #9aa7b8}
.wb .tree li li::before{left:calc(8px + var(--rest));width:calc(22px - var(--rest));
 height:calc(20px + var(--own)/2);border-width:0 0 var(--own) var(--own);border-radius:0 0 0 14px}
.wb .tree li li::after{left:9px;bottom:0;border-left-width:var(--rest)!important}
.wb .node{display:flex;gap:7px;align-items:baseline;margin-bottom:6px;padding:2px 4px 2px 8px;
 border:1px solid #9aa7b899;border-radius:8px;background:#9aa7b812;line-height:22px}
.wb .bar .node{margin:0}
.wb .node>.dim{flex:none;font-size:11px}
.wb .said{flex:1;min-width:16em;white-space:pre-wrap;overflow-wrap:anywhere}
.wb .said b{padding:2px 1px;border-radius:3px;box-shadow:inset -1px 0 #8883;
 font:13px/1 var(--jp-code-font-family,ui-monospace,monospace)}
.wb .across .said b{font-size:14px;font-weight:600}
.wb .said b.stop{color:#8889}
.wb .said q,.wb .said i{margin:0 4px;font-size:12px;opacity:.72}
.wb .node small{flex:none;padding:0 5px;border-radius:5px;font-size:11px;line-height:18px;
 background:linear-gradient(90deg,#10b98159 var(--fill),#8882 0)}
.wb .across li{display:flex;align-items:flex-start}
.wb .across .said,.wb .bar .said{flex:none;min-width:0}
.wb .tree.across li li:first-child::before{left:0;width:30px;border-left:0;border-radius:0}
.wb .tree.across li li:first-child::after{top:14px}
.wb img{display:block;max-width:100%;height:auto;margin:4px 0}
.wb table{border-collapse:collapse;margin:8px 0!important;font-size:13px!important;
 table-layout:auto!important}
.wb tr{background:none!important}
.wb th,.wb td{padding:3px 20px 3px 0!important;text-align:left!important;
 border-bottom:1px solid #8883;overflow-wrap:break-word}
"""


def visible(value: object) -> str:
    """Text with its control characters written out, so that it cannot drive a terminal."""
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def escape(value: object) -> str:
    """Text that stays text in HTML."""
    return html.escape(visible(value))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def page(body: str) -> str:
    """Wrap a view's HTML. The other classes keep MathJax away from a reply's dollar signs."""
    return f'<div class="wb mathjax_ignore tex2jax_ignore"><style>{_STYLE}</style>{body}</div>'


def apart(items: Iterable[str]) -> str:
    """Pieces of HTML that the style sheet spaces out. Without it, a dot stands between them."""
    return '<span class="bare"> · </span>'.join(items)


def bar(*items: str, dim: bool = False) -> str:
    """A heading. An item is HTML, and is put in a ``<span>`` unless it starts with a tag."""
    tagged = (item if item.startswith("<") else f"<span>{item}</span>" for item in items)
    return f'<div class="bar{" dim" * dim}">{apart(tagged)}</div>'


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    """A table whose cells are text."""
    head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in body)}</table>"


def shell() -> Any:
    """The running IPython shell, or None."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return hasattr(shell(), "kernel")


def ipywidgets() -> Any:
    try:
        import ipywidgets
    except ImportError:
        raise ImportError("This view needs ipywidgets: pip install ipywidgets") from None
    return ipywidgets


class View:
    """Something to look at, in the forms that a notebook, a web page and a terminal need.

    Attributes:
        html: The static form: a fragment with no scripts, that needs no kernel.
        text: The form for a log.
        widget: The interactive form, if there is one.
    """

    widget: Any = None

    def __init__(self, body: str, text: str, *, ansi: str | None = None) -> None:
        self.html, self.text = page(body), text
        self._ansi = ansi or text
        self._shown_in: int | None = None

    def display(self) -> None:
        """Show the view in the notebook's current cell, or else print it."""
        if in_notebook():
            self._publish()
        else:
            coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            text = self._ansi if coloured else self.text
            print(text.encode(encoding, "backslashreplace").decode(encoding))
        self._shown_in = getattr(shell(), "execution_count", None)

    def _publish(self) -> None:
        from IPython.display import display

        display({"text/html": self.html, "text/plain": self.text}, raw=True)

    def _ipython_display_(self) -> None:
        # A view that has shown itself is often its cell's value too.
        if self._shown_in != shell().execution_count:
            self.display()
        self._shown_in = None

    def _repr_html_(self) -> str:
        return self.html

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<View: {self.text.partition(chr(10))[0]}>"
