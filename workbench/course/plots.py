"""A style for pyplot that suits a light page and a dark one."""

import matplotlib
from matplotlib.figure import Figure

from workbench.views.curves import INK, PALETTE

_INKED = ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color")


def style_plots() -> None:
    """From now on, draw pyplot's figures with no background, in the colours of the views."""
    style = {
        **dict.fromkeys(_INKED, INK),
        "axes.prop_cycle": matplotlib.rcsetup.cycler(color=PALETTE),
        "axes.facecolor": "none",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "figure.figsize": (7, 2.8),
        "figure.constrained_layout.use": True,
        "figure.hooks": [f"{__name__}:_hide_background"],
    }
    matplotlib.rcParams.update(style)


def _hide_background(figure: Figure) -> None:
    # If its colour were made transparent instead, JupyterLab would paint a black or a white box
    # behind the plot. The setting figure.frameon will not do either, as pyplot overrides it.
    figure.set_frameon(False)
