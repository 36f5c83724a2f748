"""Check tool calls on every chat template that TRL ships, and write the table of families in docs/tools.md.

    python benchmarks/tool_formats.py [--write] [TEMPLATE_PREFIX ...]

Each template renders calls, and a tiny model is scripted to write exactly that text. A template is *read* if every
call comes back exactly, *enforced* if a model that wants a wrong name or type is still made to call validly, and
*misread* if it is accepted without both.
"""

import argparse
import copy
import re
import sys
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import jsonschema

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests/support"))

from support import chat  # noqa: E402
from tool_support import CLOCK, SEARCH, TEMPLATES, TOOLS, VARIED, rendered, scripted, with_template  # noqa: E402

from hf_ext import ToolFormat  # noqa: E402
from hf_ext.reasoning.template import ChatTemplate  # noqa: E402
from hf_ext.tools.detect import detect_format  # noqa: E402

FAMILIES = {
    "deepseekv4": "DeepSeek V4",
    "deepseek": "DeepSeek V3, R1",
    "diffusion_gemma": "Gemma 4",
    "gemma": "Gemma 4",
    "glm": "GLM",
    "gptoss": "gpt-oss",
    "lfm": "LFM 2",
    "llama": "Llama 3",
    "olmo": "OLMo 3",
}
SCHEMAS = {tool["function"]["name"]: copy.deepcopy(tool["function"]["parameters"]) for tool in TOOLS}
SCHEMAS["search_all"]["properties"]["since"]["type"] = ["string", "null"]  # jsonschema does not read `nullable`
TABLE = re.compile(r"(?<=<!-- families -->\n).*?(?=<!-- end -->)", re.DOTALL)


class Result(NamedTuple):
    verdict: str
    format: ToolFormat | None
    seconds: float


def problem(tokenizer) -> str:
    """What goes wrong first with a template that was accepted, or `""`."""
    for calls in ([VARIED], [SEARCH, CLOCK]):
        if (text := rendered(tokenizer, calls)) is not None:
            reply = scripted(tokenizer, text)
            if reply.tool_calls != calls or reply.content or reply.error:
                return f"{text!r} gave {reply}"
            again = [*chat(), reply.message]
            if calls[0].name not in tokenizer.apply_chat_template(again, tools=TOOLS, tokenize=False).split("Hi")[-1]:
                return f"{reply.message} loses its call"
    wrong = rendered(tokenizer, [SEARCH]).replace("search", "delete")
    mistyped = re.sub(r"(limit.*?)\b3\b", r"\1three", rendered(tokenizer, [SEARCH]), flags=re.DOTALL)
    for text, choice in ((wrong, "required"), (mistyped, "auto")):
        reply = scripted(tokenizer, text, tool_choice=choice, close_at_limit=True, max_new_tokens=len(text) + 40)
        valid = all(jsonschema.Draft202012Validator(SCHEMAS[c.name]).is_valid(c.arguments) for c in reply.tool_calls)
        if not reply.tool_calls or reply.error or not valid:
            return f"{text!r} was not corrected: {reply}"
    return ""


def measure(name: str) -> Result | None:
    """None if the template renders no call."""
    tokenizer = with_template(name, special=True)
    if rendered(tokenizer, [SEARCH]) is None:
        return None
    start = time.process_time()
    format_, refusal = ChatTemplate(tokenizer).learned(detect_format)
    seconds = time.process_time() - start
    fault = refusal or problem(tokenizer)
    verdict = "refused" if refusal else "misread" if fault else "enforced"
    print(f"{name:28}{verdict:10}{seconds:.2f} s  {fault}", flush=True)
    return Result(verdict, format_, seconds)


def family(name: str) -> str:
    return next(
        (title for prefix, title in FAMILIES.items() if name.startswith(prefix)), re.split(r"[\d_]", name)[0].title()
    )


def syntax(format_: ToolFormat) -> str:
    if format_.argument:
        return "keywords" if format_.argument[0].startswith("$key=") else "tags"
    return "own quotes" if format_.quote else "JSON"


def table(results: dict[str, Result]) -> str:
    rows = defaultdict(list)
    for name, result in results.items():
        rows[family(name), "" if result.format is None else syntax(result.format)].append(result)
    lines = ["| Family | Arguments | Templates | Read and enforced | Parallel calls | Ids |", "|---" * 6 + "|"]
    for (title, arguments), group in sorted(rows.items()):
        formats = [result.format for result in group if result.verdict == "enforced"]
        parallel = sum(format_.separator is not None for format_ in formats)
        ids = sum("$id" in format_.call[0] or "$index" in format_.call[0] for format_ in formats)
        counts = ["no" if not count else "yes" if count == len(group) else str(count) for count in (parallel, ids)]
        lines.append(f"| {title} | {arguments} | {len(group)} | {len(formats)} | {' | '.join(counts)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""])
    parser.add_argument("--write", action="store_true", help="replace the table in docs/tools.md")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The chat template did not show the tools")
    names = [name for name in TEMPLATES if name.startswith(tuple(arguments.prefixes))]
    results = {name: result for name in names if (result := measure(name))}
    verdicts = [result.verdict for result in results.values()]
    seconds = sorted(result.seconds for result in results.values())
    print(table(results))
    print({verdict: verdicts.count(verdict) for verdict in ("enforced", "refused", "misread")})
    print(f"Learning: median {seconds[len(seconds) // 2]:.2f} s, slowest {seconds[-1]:.2f} s")
    if arguments.write:
        page = ROOT / "docs" / "tools.md"
        page.write_text(TABLE.sub(lambda _: table(results), page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
