"""The parts of the Python package import each other in one direction only."""

import ast
import collections
import graphlib

from conftest import ROOT

PACKAGE = ROOT / "python" / "dryfit"
# A part may import from its own layer and those before it. Top-level modules that are not named here come first.
LAYERS = [
    {"_hooks"},
    {"_torch"},
    {"_agent", "_libraries", "_models", "_measuring", "_api"},
    {"_public", "_fit", "_reports", "__init__", "__main__"},
]
PARTS = {path.stem for path in PACKAGE.iterdir()}


def imports_in(node):
    """Those inside functions too. Only a type checker follows the ones under TYPE_CHECKING."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from imports_in(child)


def imported_parts():
    graph = collections.defaultdict(set)
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        names = (name.split(".") for name in imports_in(ast.parse(file.read_text())))
        graph[part] |= {name[1] for name in names if name[0] == "dryfit" and len(name) > 1} & PARTS - {part}
    return graph


def layer_of(part):
    return next((index for index, layer in enumerate(LAYERS) if part in layer), -1)


def test_no_part_imports_one_above_it():
    edges = [(part, used) for part, parts in imported_parts().items() for used in parts]
    assert ("_torch", "_hooks") in edges
    assert [(part, used) for part, used in edges if layer_of(used) > layer_of(part)] == []


def test_there_is_no_cycle():
    order = list(graphlib.TopologicalSorter(imported_parts()).static_order())
    assert order.index("_hooks") < order.index("_torch") < order.index("_models") < order.index("_public")
