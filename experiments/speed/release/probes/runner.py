"""This script runs a probe, and prints each figure as a line of JSON.

    python runner.py PROBE.py ARGUMENTS_AS_JSON

After each figure it waits for a line of input, which leaves the machine to the other side.
"""

import json
import runpy
import sys
import warnings


def main(path: str, arguments: str) -> None:
    """Runs the probe, until it ends or the input does."""
    warnings.simplefilter("ignore")  # Real requests have unknown ids, which each call warns of.
    answers = sys.stdout
    sys.stdout = sys.stderr  # What the probe prints must not be taken for a figure.
    for figure in runpy.run_path(path)["figures"](**json.loads(arguments)):
        print(json.dumps(figure), file=answers, flush=True)
        if not sys.stdin.readline():
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
