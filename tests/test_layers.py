"""The shape of the package: what imports what."""

import ast
import graphlib
import re
import sys
import tomllib
from collections import Counter

from jaxstream.pipeline.node import Node
from tests.support import ROOT, finish, start_python

LAYERS = [
    *("checks", "perprocess", "rules", "processes", "order", "saved", "samplers", "storage", "sources"),
    *("corpus", "tokenizing", "preparing", "gather", "pipeline", "inspecting", "definitions", "streams", "seq2seq"),
    *("layouts", "loader", "__init__", "cli", "__main__"),
]
PRIVATE_JAX = ["jaxstream.loader.coordination"]  # JAX has no public way to its key-value store.
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in (ROOT / "jaxstream").rglob("*.py")
}


def imports(tree):
    """Those inside functions too. Each is the module, if what is imported is one of ours, or else where it is from."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield whole if (whole := f"{node.module}.{alias.name}") in MODULES else node.module


def layer(module):
    return LAYERS.index(f"{module}.__init__".split(".")[1])


def test_imports_point_down_and_make_no_cycle():
    graph = {name: set(imports(tree)) & MODULES.keys() for name, tree in MODULES.items()}
    assert [(name, used) for name in graph for used in graph[name] if layer(used) > layer(name)] == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_module_reaches_into_anothers_private_names():
    reached = []
    for name, tree in MODULES.items():
        nodes = list(ast.walk(tree))
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
        own |= {"_replace", "_asdict", "_fields", "_make", "_exit"}  # Public in the standard library.
        own |= {"_set_session"}  # fsspec's clients spell their coroutines with an underscore.
        for node in nodes:
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
                reached += [(name, node.attr)] if re.match("_[^_]", node.attr) and node.attr not in own else []
            elif isinstance(node, ast.ImportFrom):
                reached += [(name, alias.name) for alias in node.names if re.match("_[^_]", alias.name)]
        reached += [(name, used) for used in imports(tree) if "._src" in used and name not in PRIVATE_JAX]
    assert reached == []


def test_everything_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [listed for name, listed in project["optional-dependencies"].items() if name not in ("test", "benchmark")]
    declared = {re.match(r"[\w-]+", each)[0] for listed in (project["dependencies"], *extras) for each in listed}
    imported = {name.partition(".")[0] for tree in MODULES.values() for name in imports(tree)}
    assert imported - sys.stdlib_module_names - {name.replace("-", "_") for name in declared} <= {"jaxstream"}


def test_batches_of_records_need_neither_jax_nor_grain_nor_any_extra():
    script = (
        "import sys, jaxstream.cli, jaxstream as js\n"
        "js.records(range(9)).sample(js.DistributedSampler(9, num_shards=2, shard_id=0)).batch(2)[1]\n"
        "print(sorted({'jax', 'grain', 'fsspec', 'pyarrow', 'tokenizers', 'matplotlib', 'numba'} & set(sys.modules)))"
    )
    assert finish(start_python("-c", script)).strip() == "[]"


def test_the_guide_for_contributors_lists_the_folders_in_this_order():
    listed = re.findall(r"^(\w+)  +\w", (ROOT / "docs/contributing.md").read_text(), re.MULTILINE)
    assert listed == [name for name in reversed(LAYERS) if (ROOT / "jaxstream" / name).is_dir()]


def nodes_of(kind):
    return [node for tree in MODULES.values() for node in ast.walk(tree) if isinstance(node, kind)]


def test_few_statements_do_several_things():
    assignments = (node for node in nodes_of(ast.Assign) if isinstance(node.value, ast.Tuple))
    assert sum(any(isinstance(target, ast.Tuple) for target in node.targets) for node in assignments) <= 100
    assert len(nodes_of(ast.NamedExpr)) <= 60


def test_no_two_classes_share_a_name():
    names = Counter(node.name.lstrip("_") for node in nodes_of(ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_a_node_overrides_at_most_eight_members():
    def subclasses(cls):
        return {found for child in cls.__subclasses__() for found in (child, *subclasses(child))}

    members = {name for name in vars(Node) if not name.startswith("_")} | {"__repr__"}
    overridden = {name for cls in subclasses(Node) for name in members & vars(cls).keys()}
    assert overridden == {"size", "specs", "plan", "find", "history", "spans", "traits", "__repr__"}


def test_a_worker_does_not_import_jax():
    assert finish(start_python("-c", "import sys, jaxstream.loader.workers; print('jax' in sys.modules)")) == "False\n"
