"""The manual's examples run, its links lead somewhere, and the API page lists every public name."""

import re
from pathlib import Path

import pytest

import hf_ext

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_run(page, real_model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"} | ({} if page == "README.md" else {"model": real_model, "tokenizer": tokenizer})
    for example in examples(page):
        exec(compile(example, page, "exec"), names)


def test_links_lead_somewhere():
    for path in PAGES.values():
        for target in re.findall(r"\]\((?!https?://)([^)#]+)", path.read_text(encoding="utf-8")):
            assert (path.parent / target).exists(), (path.name, target)


def test_the_readme_lists_every_page_and_the_api_page_every_name():
    readme, api = (PAGES[page].read_text(encoding="utf-8") for page in ("README.md", "api.md"))
    assert [page for page in PAGES if page != "README.md" and f"(docs/{page})" not in readme] == []
    assert [name for name in hf_ext.__all__ if not re.search(rf"\b{name}\b", api)] == []
