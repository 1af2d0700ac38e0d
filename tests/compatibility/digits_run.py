"""Runs the digits example with `checkpoints=` added to its `fit`, as a user would add it.

    digits_run.py EXAMPLE FOLDER PRECISION...   finish FOLDER/PRECISION; write FOLDER/PRECISION.json

With `stop` for the precision, it stops in the fifth epoch instead, and leaves FOLDER/stop.
"""

import json
import sys
from pathlib import Path


def replaced(source, old, new):
    assert source.count(old) == 1, old
    return source.replace(old, new)


example, folder = Path(sys.argv[1]).read_text(), Path(sys.argv[2])
for name in sys.argv[3:]:
    until, precision = ("updates=100", "fp32") if name == "stop" else ("epochs=10", name)
    checkpoints = f"xaccel.Checkpoints({str(folder / name)!r}, keep=1)"
    fit = f"history = runner.fit(train, {until}, checkpoints={checkpoints})"
    source = replaced(example, "runner.fit(train, epochs=10)", fit)
    exec(replaced(source, '"auto"', repr(precision)), names := {})
    if names["backend"].is_main:
        results = {
            "device": str(names["backend"].device),
            "samples": [result.samples for result in names["history"]],
            "losses": [result.loss for result in names["history"]],
            "valid loss": names["result"].loss,
        }
        (folder / f"{name}.json").write_text(json.dumps(results) + "\n")
