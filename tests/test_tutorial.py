"""The tutorial's commands, on a small file with the columns of its log."""

import re
import shlex
from itertools import groupby

import pytest

from bst_jax.core.files import read_json
from tests.helpers import (
    ROOT,
    START,
    TIMELINE,
    as_flags,
    finish,
    impressions,
    python_blocks,
    start,
    write_csv,
)

PAGE = (ROOT / "docs/tutorial.md").read_text()
SMALL = as_flags(
    {k: v for k, v in TIMELINE.items() if k not in ("train.num_epochs", "train.refit")}
)
SHORTER = {
    "bst_jax.main": [*SMALL, "--config.train.max_steps=8"],
    "bst_jax.sweep": [*SMALL, "--config.train.max_steps=8", "--config.seeds=0,1"],
}


def published_lines():
    """Over the two days that the tutorial reads."""
    shown, viewed = impressions(requests=340)

    def line(event, action, rows=()):
        time = 1_541_548_900 + 10 * (event["timestamp"] - START)
        lists = {
            "impressions": [r["item_id"] for r in rows],
            "prices": [r["item_id"][1:] for r in rows],
        }
        own = {"user_id": event["user_id"], "timestamp": time, "action_type": action}
        own |= {"reference": event["item_id"], "platform": "AU", "device": "tablet"}
        return own | {name: "|".join(values) for name, values in lists.items()}

    requests = ([*rows] for _, rows in groupby(shown, lambda row: row["request_id"]))
    clicks = [line(max(rows, key=lambda r: r["label"]), "clickout item", rows) for rows in requests]
    return clicks + [line(event, "interaction item image") for event in viewed]


@pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
def test_every_command_runs_and_writes_what_the_page_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "train.csv", published_lines())
    unnesting, ranking = python_blocks("tutorial.md")
    exec(unnesting, {})
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).replace("\\\n", "")
    for _, _, module, *arguments in map(shlex.split, script.splitlines()):
        finish(start(module, *arguments, *SHORTER.get(module, ()), cwd=tmp_path))

    for path in re.findall(r"`([\w/]+\.(?:html|csv|onnx))`", PAGE):
        assert (tmp_path / path).stat().st_size > 100
    verdicts = read_json(tmp_path / "runs/attention/verdicts.json")
    assert verdicts["differences"] and verdicts["metric"] == "requests.auc"
    assert read_json(tmp_path / "runs/updated/metrics.json")["parent"]["folder"].endswith("search")

    exec(ranking, names := {})
    assert len({*names["ranked"]["score"]}) == 3
    exec(*python_blocks("requests.md"), names)
    assert len({*names["ranked"]["score"]}) == 3
