"""Whether each torch backend can run here and, if not, the cause and the remedy."""

from __future__ import annotations

import importlib.util
import re

from xaccel.plugin import Probe


def cpu() -> Probe:
    if importlib.util.find_spec("torch") is None:
        return Probe("absent", "torch is not installed. Run `pip install torch`.")
    try:
        import torch
    except Exception as error:
        return Probe("broken", f"`import torch` fails with {error!r}. Reinstall torch.")
    versions = {"torch": str(torch.__version__)}
    if [int(part) for part in re.findall(r"\d+", torch.__version__)[:2]] < [2, 6]:
        return Probe("broken", "xaccel needs torch 2.6 or later. Upgrade torch.", versions)
    return Probe("usable", "The processor.", versions)
