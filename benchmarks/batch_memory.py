"""Measure a batch job's peak memory at 1,000 and 10,000 rows, run whole and resumed near the end.

    python benchmarks/batch_memory.py [--rows 1000 10000]

Each figure is one real `hf-ext generate` process, with a schema and a watermark. The model is tiny and each row
carries a 4 kB id, so that keeping the rows or the records would show: 9,000 more of either take 36 MB. Linux only.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
# The process reports its own peak, as `wait4` would count the memory of this one, which it was forked from.
COMMAND = """
import atexit, pathlib
from hf_ext.cli import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
main()
"""


def prepare(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    (folder / "key").write_text("12345")


def peak_megabytes(folder: Path, rows: int) -> float:
    flags = f"--model . --input {rows}.jsonl --output {rows}.out --schema schema.json --key-file key --seed 0"
    ran = subprocess.run(
        [sys.executable, "-c", COMMAND, "generate", *flags.split()], cwd=folder, capture_output=True, text=True
    )
    if ran.returncode or f"Rows: {rows}." not in ran.stderr:
        raise RuntimeError(ran.stderr)
    return int(ran.stdout) * 1024 / 1e6


def measure(folder: Path, rows: int) -> tuple[float, float]:
    with (folder / f"{rows}.jsonl").open("w") as file:
        for i in range(rows):
            print(json.dumps({"id": f"{i:04000}", "prompt": f"Is {i} even, and is it a square?"}), file=file)
    whole = peak_megabytes(folder, rows)
    with (folder / f"{rows}.out").open("r+b") as file:
        file.truncate(sum(map(len, itertools.islice(file, max(0, rows - 100)))))
    return whole, peak_megabytes(folder, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10000])
    counts = sorted(set(parser.parse_args().rows))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(folder)
        measure(folder, 8)  # fills numba's disk cache, so that no measured run pays for compiling
        print("| Rows | Whole job | Resuming the last 100 |\n|---|---|---|")
        for rows in counts:
            whole, resumed = measure(folder, rows)
            print(f"| {rows:,} | {whole:.1f} MB | {resumed:.1f} MB |", flush=True)


if __name__ == "__main__":
    main()
