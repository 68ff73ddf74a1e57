"""The tutorial's commands, on a small workbook with the columns of its log."""

import re
import shlex
from datetime import datetime, timedelta

import pandas as pd

from bst_jax.core.files import read_json
from tests.helpers import NEXT_ITEM, ROOT, START, as_flags, finish, purchases, python_blocks, start

PAGE = (ROOT / "docs/tutorial.md").read_text()
SMALL = as_flags(
    {k: v for k, v in NEXT_ITEM.items() if k not in ("train.num_epochs", "train.refit")}
)
SHORTER = {
    "bst_jax.main": [*SMALL, "--config.train.max_steps=8"],
    "bst_jax.sweep": [*SMALL, "--config.train.max_steps=8", "--config.seeds=0,1"],
}


def test_every_command_runs_and_writes_what_the_page_says(tmp_path, monkeypatch, capsys):
    lines = [
        {
            "StockCode": event["item_id"],
            "Quantity": 1,
            "InvoiceDate": datetime(2011, 9, 1) + timedelta(seconds=event["timestamp"] - START),
            "CustomerID": 12340 + int(event["user_id"][1:]),
        }
        for event in purchases()
    ]
    pd.DataFrame(lines).to_excel(tmp_path / "retail.xlsx", index=False)
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).replace("\\\n", "")
    for _, _, module, *arguments in map(shlex.split, script.splitlines()):
        finish(start(module, *arguments, *SHORTER.get(module, ()), cwd=tmp_path))

    for path in re.findall(r"`([\w/]+\.(?:html|csv|onnx))`", PAGE):
        assert (tmp_path / path).stat().st_size > 100
    assert read_json(tmp_path / "runs/attention/verdicts.json")["differences"]
    assert read_json(tmp_path / "runs/updated/metrics.json")["parent"]["folder"].endswith(
        "november"
    )

    monkeypatch.chdir(tmp_path)
    (program,) = python_blocks("tutorial.md")
    exec(program, {})
    listed = pd.read_csv("top.csv").query("user_id == 12347")["item_id"].tolist()
    assert re.findall(r"'item_id': '(\w+)'", capsys.readouterr().out) == listed != []
