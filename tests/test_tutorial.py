"""The tutorial's commands, on a simulated file with the publisher's columns and times."""

import re
import shlex

import numpy as np
import pytest

from bst_jax import load_run
from bst_jax.core.files import read_json
from tests.commands import run_command
from tests.helpers import ROOT, TIMELINE, as_flags, python_blocks, write_csv
from tests.service.clients import curl_commands, run_curl, serving

PAGE = (ROOT / "docs/tutorial.md").read_text()
SMALL = as_flags(
    {k: v for k, v in TIMELINE.items() if k not in ("train.num_epochs", "train.refit")}
)
SHORTER = {
    "bst_jax.main": [*SMALL, "--config.train.max_steps=150"],
    "bst_jax.sweep": [*SMALL, "--config.train.max_steps=8", "--config.seeds=0,1"],
}
FIRST_TIME, LAST_TIME = 1_541_030_408, 1_541_548_799  # of the publisher's train.csv
COLUMNS = (
    *("user_id", "session_id", "timestamp", "step", "action_type", "reference", "platform"),
    *("city", "device", "current_filters", "impressions", "prices"),
)


def published_lines(sessions=500):
    """Users click the hotel that they have looked at, or else mostly one near the top."""
    rng = np.random.default_rng(0)
    lines = []
    for number, time in enumerate(np.linspace(FIRST_TIME + 60, LAST_TIME, sessions).astype(int)):
        hotels = [str(hotel) for hotel in 100_000 + rng.choice(20_000, 6, replace=False)]
        clicked = hotels[min(rng.geometric(0.5), 6) - 1]
        steps = [(60, "search for destination", "Sydney, Australia")]
        if number % 2:
            clicked = rng.choice(hotels)
            steps.append((20, "interaction item image", clicked))
        steps.append((0, "clickout item", clicked))
        for step, (seconds_before, action, reference) in enumerate(steps, 1):
            session = (f"USER{number // 2}", f"{number:013x}", time - seconds_before, step)
            context = ("AU", "Sydney, Australia", "tablet", "Sort by Price|Hotel")
            lists = ("|".join(hotels), "|".join(map(str, rng.integers(40, 200, 6))))
            cells = (
                *session,
                action,
                reference,
                *context,
                *(("", "") if seconds_before else lists),
            )
            lines.append(dict(zip(COLUMNS, cells, strict=True)))
    return lines


@pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
def test_every_command_runs_and_does_what_the_page_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "train.csv", published_lines())
    two_tables, ranking, learning = python_blocks("tutorial.md")
    exec(two_tables, {})
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).replace("\\\n", "")
    *commands, serve = map(shlex.split, re.findall(r"^python .*", script, re.MULTILINE))
    for _, _, module, *arguments in commands:
        run_command(module, *arguments, *SHORTER.get(module, ()), cwd=tmp_path)

    for path in re.findall(r"`([\w/]+\.(?:html|csv|onnx))`", PAGE):
        assert (tmp_path / path).stat().st_size > 100
    verdicts = read_json(tmp_path / "runs/attention/verdicts.json")
    assert verdicts["differences"] and verdicts["metric"] == "requests.auc"
    assert read_json(tmp_path / "runs/updated/metrics.json")["parent"]["folder"].endswith("search")

    exec(ranking, names := {})
    viewed = names["look"]["item_id"]
    context = {"device": "tablet", "platform": "AU"}
    unseen = load_run("runs/search").rank(names["hotels"], time=names["now"], context=context)
    assert "position" not in names["hotels"]
    assert names["ranked"]["item_id"][0].as_py() == viewed
    assert names["ranked"]["score"][0].as_py() > 1.5 * unseen["score"][0].as_py()
    with serving(*serve[3:], cwd=tmp_path) as (_, client):
        *_, served = (run_curl(client, curl) for curl in curl_commands(ROOT / "docs/tutorial.md"))
    assert served["items"] == names["ranked"].to_pylist()
    exec(learning, names)
    saved = read_json(tmp_path / "runs/live/metrics.json")["saved"]
    assert names["learned"] > 0 and saved["trained_until"].startswith("2018-11-06")
    exec(*python_blocks("requests.md"), names)
    assert len({*names["ranked"]["score"]}) == 3
