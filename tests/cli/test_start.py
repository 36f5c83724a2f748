"""The commands that run no model answer without waiting for torch."""

import os
import subprocess
import sys
from pathlib import Path

from support import DATA

import hf_ext

SCRIPT = """
import sys
from hf_ext.cli import app

results, source = sys.argv[1:]
helps = [[name, "--help"] for name in ("generate", "classify", "export", "keygen", "detect")]
for arguments in [["--help"], *helps, ["keygen", "key"], ["export", results, "--input", source, "--output", "a.csv"]]:
    app(arguments, standalone_mode=False)
    assert not {"torch", "transformers"} & sys.modules.keys(), arguments
"""


def test_help_keygen_and_export_import_no_torch(tmp_path):
    command = [sys.executable, "-c", SCRIPT, DATA / "released/out.jsonl", DATA / "released/in.jsonl"]
    environment = os.environ | {"PYTHONPATH": str(Path(hf_ext.__file__).parents[1])}
    ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert (tmp_path / "key").exists() and (tmp_path / "a.csv").exists()
