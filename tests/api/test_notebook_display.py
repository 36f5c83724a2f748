import threading
from html.parser import HTMLParser

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from support import Script, small_tokenizer, tiny_model

from hf_ext import Completion, ToolCall, generate, stream

TOKENIZER = small_tokenizer()
HOSTILE = "<script>alert(1)</script> $x$ &amp;"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_completion_folds_reasoning_and_escapes_everything():
    calls = [ToolCall("f", {"a": HOSTILE})]
    page = Page(Completion(HOSTILE, HOSTILE, calls, valid=False, error=HOSTILE, stop_string=HOSTILE)._repr_html_())
    assert page.text.count(HOSTILE) == 5 and ("details", {}) in page.tags
    assert {tag for tag, _ in page.tags} == {"div", "details", "summary", "span"}


def test_a_long_list_shows_its_start():
    completions = generate(tiny_model(TOKENIZER), TOKENIZER, ["a"] * 23, max_new_tokens=1)
    text = Page(completions._repr_html_()).text
    assert text.count("1 tokens") == 20 and text.endswith("and 3 more")


@pytest.fixture
def shell():
    yield InteractiveShell.instance()
    InteractiveShell.clear_instance()


def test_a_stream_draws_itself(shell):
    options = {"reasoning": "think", "logits_processor": [Script(TOKENIZER, f"<think>Hm</think>{HOSTILE}")]}
    with capture_output() as captured:
        shell.display_formatter.format(stream(tiny_model(TOKENIZER), TOKENIZER, "Q", **options))
    page = Page(captured.outputs[-1].data["text/html"])
    assert page.text.endswith(f"Hm{HOSTILE}stop") and "script" not in dict(page.tags)


def test_interrupting_the_drawing_stops_generation(shell, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("hf_ext.api.notebook.card", interrupt)
    deltas = stream(tiny_model(TOKENIZER), TOKENIZER, "Q", min_new_tokens=2000, max_new_tokens=2000)
    with pytest.raises(KeyboardInterrupt):
        deltas._ipython_display_()
    assert "hf_ext.stream" not in [thread.name for thread in threading.enumerate()]
