"""Jobs on inputs whose rows release e2cef06 counted in another way. It gave these digests: never regenerate them."""

import json
from pathlib import Path

import pytest
from cli_support import KEY, job_on, read_records, save_model

from hf_ext.jobs.loading import Checkpoint
from hf_ext.jobs.results import open_results
from tests.jobs.test_export import exported
from tests.jobs.test_input import save

FILES = {
    "in/a.key": f"{KEY}\n",
    "in/b.txt": "Wide".encode("utf-16"),
    "in/c.txt": "Hi",
    "in/d.txt": "x" * (2**22 + 1),
    "in.json": '[\n{"prompt": "a"},\n{"prompt": "b"}\n]\n',
    "in.jsonl": '{"prompt": "a"}\n{"prompt": "' + "x" * 2**22 + '"}\n',
}
INPUTS = {
    "in": ("05101d36104463592826c62d46fd089a05818fa903db81eff050f7805c00f8ad", [1, 2, 3, 4]),
    "in.json": ("dc73b711613cc7870e4264a09f5e5732bea563a25e238646e7123774711acdd2", [1, 2, 3, 4]),
    "in.jsonl": ("298670cbaa221a7a25fab977ea4730f9296a9ea13f8e22e41c4271cf2d6b6068", [1, 2]),
}


@pytest.mark.parametrize("source", INPUTS)
def test_the_job_resumes_and_exports(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        save(name, text)
    digest, lines = INPUTS[source]
    model = Checkpoint(save_model("model")).describe()["model"]
    with open_results("out.jsonl") as results:
        results.begin({"reasoning": "auto", "max-new-tokens": 4, "input": digest, "model": model}, [])
        results.append([{"line": 1, "content": "kept", "error": ""}])
    ran = job_on("model")(source)
    assert "is complete" in ran.err and [record["line"] for record in read_records()] == lines
    table = exported(source, "a.parquet")
    assert table["content"][0] == "kept" and table["line"] == lines and str(KEY) not in json.dumps(table)
    assert "weights" not in Path("out.jsonl.job").read_text()
