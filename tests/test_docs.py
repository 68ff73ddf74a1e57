"""The docs' Python examples run, and their links lead somewhere."""

import re
import shutil

import pyarrow.parquet as pq
import pytest

from bst_jax import load_run, train_and_evaluate
from bst_jax.data.layouts import LAYOUTS
from bst_jax.model import encoders
from tests.helpers import ROOT, log_config, random_events, write_csv

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "experiments/results/README.md"]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_from_a_trained_run_to_ranked_candidates(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/stored/run_v1", tmp_path / "runs/shop")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(python_blocks("serving.md")), names)
    assert names["ranked"].num_rows == 400
    assert names["explanation"].table["item_id"].to_pylist() == ["7", "52", "17"]
    assert (tmp_path / "attention.png").stat().st_size > 1000


def test_from_three_tables_to_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    events = [
        {
            "customer": e["user_id"],
            "sku": e["item_id"],
            "event_time": e["timestamp"],
            "page": "home",
        }
        | {"event_type": ["view", "cart"][e["label"]]}
        for e in random_events()
    ]
    write_csv(tmp_path / "events.csv", events)
    customers = [{"customer": f"u{i}", "age": 20 + i, "city": i % 3} for i in range(20)]
    write_csv(tmp_path / "customers.csv", customers)
    products = [
        {"sku": f"i{i}", "department": i % 4, "brand": i % 7, "price": i, "tags": "red|wool"}
        for i in range(60)
    ]
    write_csv(tmp_path / "products.csv", products)
    config, program = python_blocks("data.md")
    (tmp_path / "shop.py").write_text(config)
    exec(program, {})
    assert "department" in (tmp_path / "runs/frame/report.html").read_text()
    assert load_run(tmp_path / "runs/frame").rank(["i1", "i2"], user="u1").num_rows == 2


def test_a_new_encoder_on_a_new_data_set(tmp_path, monkeypatch):
    encoder, layout = python_blocks("extending.md")
    (tmp_path / "max_pool.py").write_text(encoder)
    monkeypatch.setattr(encoders, "__path__", [*encoders.__path__, str(tmp_path)])
    exec(layout, names := {})
    monkeypatch.setitem(LAYOUTS, "plays", names["files"])
    events = sorted(random_events(), key=lambda event: event["timestamp"])
    lines = (f"{e['user_id']};{e['item_id']};{e['timestamp']};{29 + e['label']}" for e in events)
    (tmp_path / "plays-1.txt").write_text("\n".join(lines))
    config = log_config(tmp_path, {"data.layout": "plays", "model.name": "max_pool"})
    train_and_evaluate(config, tmp_path / "run")
    tested = pq.read_table(tmp_path / "run/predictions.parquet").sort_by("timestamp")
    assert tested["label"].to_pylist() == [event["label"] for event in events[-40:]]
    scores = load_run(tmp_path / "run").score(tested.drop_columns("score"))
    assert scores == pytest.approx(tested["score"].to_numpy(), abs=1e-5)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
