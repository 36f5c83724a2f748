"""What an input can make a job open, and what resuming tries again. The only server is this file's own."""

import base64
import http.server
import io
import threading
import time
from pathlib import Path

import pytest
from cli_support import KEY, assert_refused, command, job_on, numbered, read_records, save_model, write_rows
from PIL import Image
from safetensors.torch import load_file, save_file
from support import chat

from hf_ext.jobs import downloads, loading
from hf_ext.jobs.access import Access
from hf_ext.jobs.generation import Generation
from hf_ext.jobs.identity import digest_model
from hf_ext.jobs.media import sources_of
from hf_ext.jobs.rows import InputRows, Prompting
from hf_ext.jobs.tables import open_table
from tests.jobs.test_models import seeing  # noqa: F401
from tests.prompts.test_processors import vision  # noqa: F401

OUT = Path("out.jsonl")


def png(colour):
    Image.new("RGB", (32, 32), colour).save(data := io.BytesIO(), "png")
    return data.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, colour in {"data/own.png": "red", "private/secret.png": "blue"}.items():
        Path(name).parent.mkdir()
        Path(name).write_bytes(png(colour))
    Path("data/link.png").symlink_to("../private/secret.png")
    Path("data/door").symlink_to("../private")


@pytest.fixture
def look(seeing, monkeypatch):  # noqa: F811
    """Run a vision model on these rows."""
    monkeypatch.setattr(loading.Checkpoint, "load_processor", lambda _: seeing[1][1])  # which is slow

    def look(sources, *flags):
        write_rows([{"prompt": "Name it", "photo": source} for source in sources], "data/in.jsonl")
        return job_on(seeing[0])("data/in.jsonl", "--image-column", "photo", *flags)

    return look


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        fault = None if self.server.is_well and self.path != "/404" else self.path[1:]
        if fault == "stall":
            time.sleep(1)
            return
        self.send_response(int(fault) if fault and fault.isdigit() else 200)
        self.send_header("Content-Length", len(png("red")) + (fault == "short") + 2**31 * (self.path == "/huge"))
        self.end_headers()
        self.wfile.write(png("red"))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.is_well, server.url = [], False, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def in_chat(part, role="user"):
    return {"messages": [{"role": role, "content": [part, {"type": "other"}]}]}


PLACES = {
    "column": lambda source: {"prompt": "Hi", "photo": source},
    "list": lambda source: {"prompt": "Hi", "photo": [{"path": source, "bytes": None}]},
    "image": lambda source: in_chat({"type": "image", "image": source}),
    "no type": lambda source: in_chat({"type": None, "image": source}),
    "base64": lambda source: in_chat({"type": "image", "base64": source}),
    "tool": lambda source: in_chat({"type": "image", "url": source}, "tool"),
    "audio": lambda source: in_chat({"type": "input_audio", "input_audio": {"data": source}}),
    "frames": lambda source: in_chat({"type": "video", "video": [source]}),
    "request": lambda source: {"custom_id": "a", "body": in_chat({"type": "video_url", "video_url": {"url": source}})},
}


def read(row, **allowed):
    write_rows([row, {"prompt": "Hi", "photo": None}], "data/in.jsonl")
    with open_table("data/in.jsonl") as table:
        return next(iter(InputRows(table, Prompting(image_columns=("photo",), access=Access(**allowed)))))


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_row_names_only_what_the_user_allows(place, server):
    secret = Path("private/secret.png").resolve()
    assert sources_of(read(place("own.png")).prompt) == [str(Path("data/own.png").resolve())]
    for source in (str(secret), "../private/secret.png", "private/secret.png", "link.png", "door/secret.png"):
        assert "--allow-folder" in read(place(source), urls=True).error
        assert sources_of(read(place(source), folders=(Path("private"),)).prompt) == [str(secret)]
    assert "--allow-urls" in read(place(server.url), folders=(Path(),)).error
    assert sources_of(read(place(server.url), urls=True).prompt) == [server.url]
    assert read(place(secret.as_uri()), urls=True).error and not server.asked


def test_data_in_a_row_needs_no_leave_and_options_are_no_way_round():
    data = base64.b64encode(png("red")).decode()
    for source in (data, f"data:image/png;base64,{data}", "AAAA" * 2**21):
        assert sources_of(read(PLACES["image"](source)).prompt) == [source]
    assert not read(in_chat({"type": "result", "url": "https://example.invalid"}, "tool")).error
    options = {"chat_template_kwargs": {"processor_kwargs": {"images": ["private/secret.png"]}}}
    assert "processor_kwargs" in read({"custom_id": "a", "body": {"messages": chat()} | options}).error


def test_allowing_a_folder_and_mending_a_file_rerun_only_those_rows(look):
    sources = ["link.png", "own.png", "late.png"]
    ran = look(sources)
    assert ran.status == 3 and "2 of the failed rows may pass next time" in ran.err
    OUT.chmod(0o600)
    Path("data/late.png").write_bytes(png("red"))
    ran = look(sources, "--allow-folder", "private")
    blue, red, late = (record["content"] for record in read_records())
    assert ran.status == 0 and "This run: 2 row(s)" in ran.err and red == late != blue
    assert "This run" not in look(sources).err and OUT.stat().st_mode & 0o777 == 0o600

    Path("data/own.png").write_bytes(png("blue"))
    assert "This run: 1 row(s)" in look(sources).err
    assert [record["content"] for record in read_records()] == [blue, blue, red]


def test_a_url_that_fails_for_now_is_tried_again_on_resuming(look, server, monkeypatch):
    monkeypatch.setattr(downloads, "SILENT_SECONDS", 0.3)
    sources = ["own.png", *(f"{server.url}/{name}" for name in ("stall", "503", "short", "404", "huge", "é 1.png"))]
    assert look(sources).status == 3 and not server.asked
    assert look(sources, "--allow-urls").status == 3
    for record, words in zip(read_records()[1:], ["timed out", "503", "ended early", "404", "limit"], strict=False):
        assert words in record["error"]
    OUT.write_bytes(OUT.read_bytes()[:-9])
    server.asked, server.is_well = [], True
    assert "Valid: 0. Cut off: 5. Failed: 2. This run: 4 row(s)" in look(sources, "--allow-urls").err
    assert sorted(server.asked) == ["/%C3%A9%201.png", "/503", "/short", "/stall"]
    records = read_records()
    assert [record["line"] for record in records] == list(range(1, 8)) and not any("retry" in r for r in records)
    assert len({record["content"] for record in records if not record["error"]}) == 1


def test_one_prompts_url_has_a_timeout_too(server, monkeypatch):
    monkeypatch.setattr(downloads, "SILENT_SECONDS", 0.1)
    assert_refused(command("generate", "Hi", "--model", "./nowhere", "--image", f"{server.url}/stall"), "timed out")


COMMANDS = [["generate"], ["classify", "--labels", "a,b"], ["extract", "--schema", "schema.json"]]


@pytest.mark.parametrize("start", COMMANDS, ids=lambda start: start[0])
@pytest.mark.parametrize("target", ["../private", "../private/note.txt"])
def test_a_link_out_of_an_input_folder_needs_leave(start, target):
    Path("schema.json").write_text('{"properties": {"a": {"type": "string"}}}')
    Path("private/note.txt").write_text("Secret")
    Path("in").mkdir()
    Path("in/link").symlink_to(target)
    arguments = *start, "--input", "in", "--output", OUT, "--model", "./nowhere"
    assert_refused(command(*arguments), "--allow-folder")
    assert_refused(command(*arguments, "--allow-folder", "private"), "Cannot load the model")


def test_a_key_in_an_input_folder_is_neither_read_nor_exported(folder):
    Path("in").mkdir()
    for name, text in {"a.txt": "Hi", "b.txt": "42", "notes.txt": f"{KEY}\n", "short.key": "42\n"}.items():
        Path("in", name).write_text(text)
    with pytest.warns(UserWarning, match="looks like a watermark key"):
        assert job_on(folder)("in").status == 0
        assert command("export", OUT, "--input", "in", "--output", "a.csv").status == 0
        with open_table("in", as_documents=True) as documents:
            assert documents.count == 2
        with pytest.raises(ValueError, match="nothing but a watermark key"), open_table("in/notes.txt", True):
            pass
    assert [record["id"] for record in read_records()] == ["a.txt", "b.txt"]
    assert str(KEY) not in Path("a.csv").read_text()
    ran = command("classify", "Hi", "--labels", "in/notes.txt")
    assert "looks like a key" in ran.err and str(KEY) not in ran.err


def test_a_change_to_one_weight_is_noticed():
    write_rows(numbered(2))
    run, path = job_on(save_model("model")), "model/model.safetensors"
    save_file(weights := load_file(path) | {"spare": load_file(path)["model.norm.weight"].repeat(2**17)}, path)
    weights = {name: weight.clone() for name, weight in weights.items()}
    assert run("in.jsonl").status == 0
    sampled = digest_model(Path("model"))
    for place in range(0, 2**20, 500):  # until the change falls between two samples
        (spare := weights["spare"].clone())[place] += 1
        save_file(weights | {"spare": spare}, path)
        if digest_model(Path("model")) == sampled:
            break
    assert digest_model(Path("model")) == sampled
    assert_refused(run("in.jsonl"), "different --model")


@pytest.mark.filterwarnings("error:.*rows will fail")
def test_a_bad_option_in_a_late_row_is_told_before_any_row_runs(folder, monkeypatch):
    bodies = [{"messages": chat()}] * 40 + [{"messages": chat(), "temprature": 1}]
    write_rows([{"custom_id": str(number), "body": body} for number, body in enumerate(bodies)])
    monkeypatch.setattr(Generation, "run", lambda *_: pytest.fail("A row ran first."))
    with pytest.raises(UserWarning, match=r"1 of the rows will fail.*line 41.*'temperature'"):
        job_on(folder)("in.jsonl", "--batch-size", 1)
    assert not OUT.read_bytes()
