import ast
from pathlib import Path

import hf_ext

ROOT = Path(hf_ext.__file__).parent
MODULES = {path: list(ast.walk(ast.parse(path.read_text(encoding="utf-8")))) for path in ROOT.rglob("*.py")}
LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"jobs", "trainer", "selfcheck", "server"},
    {"extraction"},
    {"api"},
    {"engine"},
    {"plugins"},
    {"sequence"},
    {"options"},
    {"prompts"},
    {"tools"},
    {"grammar", "watermark"},
    {"reasoning"},
    {"results", "frame"},
    {"tokens", "sources", "kernels", "display", "devices", "checks", "extras", "filled"},
    {"wording"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name + ".").split(".") for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def defined(nodes):
    """The names that a module gives to its functions, classes, variables and attributes."""
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    named = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)}
    return named | {getattr(node, "attr", None) or getattr(node, "id", None) for node in stored}


def test_imports_point_downwards():
    for path, nodes in MODULES.items():
        part = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for package, target, *_ in imports(nodes):
            assert package != "hf_ext" or target == part or DEPTH[target] > DEPTH[part], (path, target)


def test_no_module_uses_anothers_private_names():
    ours = set().union(*map(defined, MODULES.values()))
    for path, nodes in MODULES.items():
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)} & ours - defined(nodes)
        used.update(name for parts in imports(nodes) if parts[0] == "hf_ext" for name in parts)
        assert not list(filter(is_private, used)), path
