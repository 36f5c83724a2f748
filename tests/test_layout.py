import ast
from pathlib import Path

import hf_ext

ROOT = Path(hf_ext.__file__).parent
LAYERS = [
    {"__init__", "__main__"},
    {"cli", "trainer"},
    {"generation"},
    {"decoding"},
    {"watermark", "grammar", "stopping"},
    {"reasoning"},
    {"history"},
    {"call"},
    {"tokens", "kernels", "display", "devices"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def test_imports_point_downwards():
    for path in ROOT.rglob("*.py"):
        part = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, target, *_ in ((prefix + alias.name + ".").split(".") for alias in node.names):
                    assert package != "hf_ext" or target == part or DEPTH[target] > DEPTH[part], (path, target)
