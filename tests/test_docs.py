"""The examples in the manual and the docstrings run, links lead somewhere, and the API page lists every public name."""

import copy
import doctest
import re
from pathlib import Path

import pytest

import hf_ext

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_run(page, real_model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"} | ({} if page == "README.md" else {"model": real_model, "tokenizer": tokenizer})
    if page == "recipes.md":  # which trains the model
        names = copy.deepcopy(names)
    for example in examples(page):
        exec(compile(example, page, "exec"), names)


@pytest.mark.slow
@pytest.mark.parametrize("name", hf_ext.__all__)
def test_each_public_name_has_an_example_that_runs(name, real_model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example", "model": real_model, "tokenizer": tokenizer}
    example = doctest.DocTestParser().get_doctest(getattr(hf_ext, name).__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


def test_links_lead_somewhere():
    for path in PAGES.values():
        prose = re.sub(r"(?s)```.*?```", "", path.read_text(encoding="utf-8"))
        for target, anchor in re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", prose):
            linked = path.parent / target if target else path
            assert linked.exists(), (path.name, target)
            assert not anchor or anchor in anchors(linked), (path.name, target, anchor)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_files_that_the_architecture_names_exist():
    root = Path(hf_ext.__file__).parent
    names = re.findall(r"`([\w/]+\.py)`", (root.parent / "docs/architecture.md").read_text(encoding="utf-8"))
    folders = (root, root / "grammar/schema", root.parent)
    assert len(names) > 40
    assert [name for name in names if not any((folder / name).exists() for folder in folders)] == []


def test_the_readme_lists_every_page_and_the_api_page_every_name():
    readme, api = (PAGES[page].read_text(encoding="utf-8") for page in ("README.md", "api.md"))
    assert [page for page in PAGES if page != "README.md" and f"(docs/{page})" not in readme] == []
    assert [name for name in hf_ext.__all__ if not re.search(rf"\b{name}\b", api)] == []
