"""Imports point down only."""

import ast
import re

import jaxstream as js
from tests.support import ROOT, finish, start_python

LAYERS = ["checks", "portable", "order", "storage", "sources", "text", "rows", "batches", "loader", "cli"]

# `rows.batch()` has to name the class that it returns. It does so late, inside the method.
UPWARD = {("rows/base.py", "batches")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_layer_imports_one_above_it():
    upward = set()
    for path in (ROOT / "jaxstream").rglob("*.py"):
        name = path.relative_to(ROOT / "jaxstream")
        layer = name.parts[0].removesuffix(".py")
        if layer not in ("__init__", "__main__", "cli"):
            for package, target, *_ in (f"{module}.__init__".split(".") for module in imports(path)):
                if package == "jaxstream" and target not in LAYERS[: LAYERS.index(layer) + 1]:
                    upward.add((str(name), target))
    assert upward == UPWARD


def test_no_other_packages_private_modules_are_imported():
    names = [name for path in (ROOT / "jaxstream").rglob("*.py") for name in imports(path)]
    assert len(names) > 500 and not [name for name in names if "._src" in name]


def test_batches_need_neither_jax_nor_grain_nor_any_extra():
    script = (
        "import sys, jaxstream.cli, jaxstream as js\n"
        "js.records(range(9)).sample(js.DistributedSampler(9, num_shards=2, shard_id=0)).batch(2)[1]\n"
        "print(sorted({'jax', 'grain', 'fsspec', 'pyarrow', 'tokenizers', 'matplotlib'} & set(sys.modules)))"
    )
    assert finish(start_python("-c", script)).strip() == "[]"


def test_the_reference_lists_exactly_the_exported_names():
    reference = (ROOT / "docs/reference.md").read_text()
    assert set(re.findall(r"`js\.(\w+)", reference)) == set(js.__all__)
    for name in js.__all__:
        exported = getattr(js, name)
        public = [attribute for attribute in vars(exported) if not attribute.startswith("_")]
        assert [attribute for attribute in public if attribute not in reference] == []
