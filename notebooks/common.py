"""What the notebooks share: the switch for a small run, and the look and place of the plots."""

import io
import os
from pathlib import Path

import matplotlib.pyplot as plt

# With JAXRKHS_SMALL=1 a notebook uses little data, and leaves the pictures on disk alone.
SMALL = os.environ.get("JAXRKHS_SMALL") == "1"

BLUE, ORANGE, GREEN, PURPLE = "#2166ac", "#e0701a", "#1b9470", "#8856a7"
INK, GREY = "#222222", "#9a9a9a"

plt.rcParams.update(
    {
        "axes.prop_cycle": plt.cycler(color=[BLUE, ORANGE, GREEN, PURPLE]),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 11,
        "figure.constrained_layout.use": True,
        "legend.fontsize": 9,
        "legend.frameon": False,
        "lines.linewidth": 1.8,
        "savefig.dpi": 100,
    }
)


def save(figure, name):
    if SMALL:
        figure.savefig(io.BytesIO(), dpi=20)
        return
    path = Path(__file__).parent / "figures" / f"{name}.png"
    figure.savefig(path)
    print(f"Saved {path}")
