"""Print the speed table: `python benchmarks/speed [--device cuda] [PART ...]`. docs/performance.md has the method."""

import argparse
import os
import platform
from importlib.metadata import version

import drafts
import end_to_end
import footprint
import labels
import llama_server
import long_output
import serving
import sharing
import steps
import tickets
import torch
import transformers

PARTS = {
    "tickets": tickets.one_call,
    "lone-tickets": tickets.one_at_a_time,
    "work": tickets.work_done,
    "same-tokens": tickets.same_tokens,
    "limits": tickets.uneven_limits,
    "threads": sharing.threads,
    "hybrid": sharing.hybrid_samples,
    "long-prompt": sharing.one_long_prompt,
    "llama.cpp": llama_server.compare,
    "server": serving.clients,
    "soak": serving.soak,
    "scaling": tickets.scaling,
    "classify": labels.classification,
    "quote": labels.large_source,
    "json": end_to_end.json_extraction,
    "text": end_to_end.free_text,
    "plug-ins": end_to_end.plug_ins,
    "sampler": steps.sampler,
    "watermark": steps.watermark,
    "grammar": steps.grammar,
    "stops": steps.stops,
    "long": long_output.plug_ins,
    "streaming": long_output.streaming,
    "memory": footprint.peak_memory,
    "first-call": footprint.first_call,
    "drafts": drafts.draft_passes,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: float32 on a CPU, else bfloat16")
    arguments = parser.parse_args()
    if arguments.dtype:
        os.environ["BENCHMARK_DTYPE"] = arguments.dtype  # which the processes of the memory parts inherit
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"unknown parts: {sorted(unknown)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = torch.device(arguments.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "transformers", "llguidance", "xgrammar", "numba")
    )
    print(f"{hardware}, {torch.get_num_threads()} threads, Python {platform.python_version()}, {packages}\n")
    print("| Work | hf_ext | Peer | Ratio |\n|---|---|---|---|")
    for part in arguments.parts or PARTS:
        for row in PARTS[part](device):
            print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
