"""The script of an export: several of our modules as one file that needs nothing of ours."""

import ast
import inspect
from collections.abc import Sequence
from importlib import import_module


def joined_script(modules: Sequence[str], docstring: str) -> str:
    """Each of `modules` may import names from those before it. Other imports go to the top."""
    imports: dict[str, None] = {}
    parts = []
    for name in modules:
        source = inspect.getsource(import_module(name))
        _, *statements = ast.parse(source).body
        header = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
        for statement in header:
            if getattr(statement, "module", None) not in modules:
                imports[ast.unparse(statement)] = None
        parts.append("\n".join(source.splitlines()[header[-1].end_lineno :]).strip())
    return "\n\n\n".join([f'"""{docstring}"""', "\n".join(sorted(imports)), *parts]) + "\n"
