"""A style for pyplot that suits a light page and a dark one."""

from typing import Any

from matplotlib import rcParams, rcsetup
from matplotlib.figure import Figure

from workbench.views.curves import INK, PALETTE

_INKED = ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color")


def style_plots() -> None:
    """From now on, draw pyplot's figures with no background, in the colours of the views."""
    style: dict[Any, Any] = {
        **dict.fromkeys(_INKED, INK),
        "axes.prop_cycle": rcsetup.cycler(color=PALETTE),
        "axes.facecolor": "none",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "figure.figsize": (7, 2.8),
        "figure.hooks": [f"{__name__}:_prepare"],
    }
    rcParams.update(style)


def _prepare(figure: Figure) -> None:
    """pyplot calls this for each new figure. The views lay out their own, without pyplot."""
    figure.set_layout_engine("constrained")
    # Hide the background. With a transparent colour instead, JupyterLab would paint a black or a
    # white box behind the plot. The setting figure.frameon will not do, as pyplot overrides it.
    figure.set_frameon(False)
