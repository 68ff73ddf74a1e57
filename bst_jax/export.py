"""This command exports a run's scoring function, or the vectors of its users and items.

python -m bst_jax.export --workdir=DIR --output=NEW_DIR [--format=onnx|vectors]
"""

from pathlib import Path

from absl import flags

from bst_jax import cli
from bst_jax.core.errors import UserError
from bst_jax.exporting.writing import write_jax, write_onnx, write_vectors
from bst_jax.reports import vector_summary
from bst_jax.serving.saved import open_run

_WRITERS = {"jax": write_jax, "onnx": write_onnx, "vectors": write_vectors}

_WORKDIR = flags.DEFINE_string("workdir", None, "A finished run's folder.")
_OUTPUT = flags.DEFINE_string("output", None, "The new folder to write.")
_OBSERVE = flags.DEFINE_string("observe", None, "A log of newer events, for the items' counts.")
_FORMAT = flags.DEFINE_enum(
    "format",
    "jax",
    list(_WRITERS),
    "jax is a function of integer codes. onnx takes raw values, and needs no JAX. vectors writes a "
    "next-item model's user and item vectors, for a nearest-neighbour index.",
)


def main(overrides: cli.Overrides) -> None:
    """Opens the run, adds any newer events to it, and writes the export."""
    if overrides or not (_WORKDIR.value and _OUTPUT.value):
        raise UserError("Give --workdir=DIR and --output=NEW_DIR, and no config key.")
    run = open_run(Path(_WORKDIR.value).expanduser())
    if _OBSERVE.value:
        run = run.with_observed_events(_OBSERVE.value, "--observe")
    write = _WRITERS[_FORMAT.value]
    write(run, Path(_OUTPUT.value).expanduser())
    print(f"Wrote {_OUTPUT.value}")
    if _FORMAT.value == "vectors":
        print(vector_summary.summary(run.metrics))


if __name__ == "__main__":
    cli.run_command(main)
