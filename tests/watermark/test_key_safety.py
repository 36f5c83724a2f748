"""A key is whole or absent, and shows nowhere but in its file."""

import pickle
import traceback
from pathlib import Path
from unittest import mock

import pytest
from cli_support import KEY, assert_refused, command
from support import small_tokenizer, tiny_model

from hf_ext import GumbelWatermark, KeyRing, generate
from hf_ext.watermark.keys import derive_key, labelled_key

SECRETS = [int(key) for key in (KEY, labelled_key(KEY, "a"), derive_key(KEY, "key_a"), derive_key(KEY, "key_b"))]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("key").write_text(f"{KEY}\n")


def test_a_full_disk_leaves_no_short_key():
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5, before[1]))
    try:
        ran = command("keygen", "new")
        with pytest.raises(OSError, match="too large"):
            GumbelWatermark(KEY).write_key_file("copy")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert_refused(ran, "No key was made")
    assert list(Path().iterdir()) == [Path("key")]


def read_a_file_of_two_keys():
    Path("two").write_text(f"{KEY}\n{KEY}\n")
    GumbelWatermark(key_file="two")


def interrupt_detection(mark):
    with mock.patch("hf_ext.kernels.cpu.replay_races", side_effect=KeyboardInterrupt):
        mark.detect(list(range(20)))


def interrupt_generation():
    with mock.patch("hf_ext.engine.routes.Router.run", side_effect=KeyboardInterrupt):
        generate(tiny_model(small_tokenizer()), small_tokenizer(), ["Hi"] * 2, watermark=GumbelWatermark(KEY))


MISHAPS = {
    "a bad setting": lambda: GumbelWatermark(KEY, alpha=2),
    "a bad setting, from a file": lambda: GumbelWatermark(key_file="key", context_width=0),
    "a string": lambda: GumbelWatermark(str(KEY)),
    "out of range": lambda: GumbelWatermark(-KEY),
    "both": lambda: GumbelWatermark(KEY, key_file="key"),
    "the key as its file": lambda: GumbelWatermark(key_file=str(KEY)),
    "a bad file": read_a_file_of_two_keys,
    "a bad label": lambda: GumbelWatermark(KEY).derive(""),
    "a file that exists": lambda: GumbelWatermark(KEY).derive("a").write_key_file("key"),
    "a ring": lambda: KeyRing({"a": GumbelWatermark(KEY), "b": GumbelWatermark(KEY)}),
    "detection": lambda: interrupt_detection(GumbelWatermark(KEY)),
    "detection under two keys": lambda: interrupt_detection(GumbelWatermark(KEY, "dual_key_gumbel")),
    "generation": interrupt_generation,
}


@pytest.mark.parametrize("mishap", MISHAPS.values(), ids=MISHAPS)
def test_a_traceback_with_locals_shows_no_key(mishap):
    with pytest.raises((ValueError, TypeError, OSError, KeyboardInterrupt)) as caught:
        mishap()
    shown = "".join(traceback.TracebackException.from_exception(caught.value, capture_locals=True).format())
    assert [key for key in SECRETS if str(key) in shown or str(key - 2**64) in shown] == []


def test_a_pickle_notices_that_its_key_file_was_replaced():
    master = GumbelWatermark(key_file="key")
    saved = list(map(pickle.dumps, (master, master.derive("a"), KeyRing({"a": master}))))
    Path("key").write_text(f"{KEY + 1}\n")
    for data in saved:
        with pytest.raises(ValueError, match="holds another key"):
            pickle.loads(data)
    Path("key").write_text(f" {KEY}\r\n")
    assert pickle.loads(saved[1]) == master.derive("a")


def test_a_pickle_of_an_earlier_release_loads():
    data = b"chf_ext.watermark.mark\n_unpickle\n(Vkey\n(Va\nt(dtR."  # a path, the labels and the settings
    assert pickle.loads(data) == GumbelWatermark(KEY).derive("a")
