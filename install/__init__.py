"""nanoREFER as an installed package, which adds the one name `nanorefer`.

    from nanorefer import Explainer

Our files import each other plainly, as `model` or `data`, and a user's folder may have its own
files of those names. So here they are loaded as `nanorefer.model` and so on, and their imports are
sent to the same place. Nothing in a clone uses this file.
"""

import builtins
import sys
from importlib import import_module
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).with_name("source")
if not SOURCE.exists():  # `pip install -e` leaves the files in the clone
    SOURCE = Path(__file__).parent.parent
__path__ = [str(SOURCE)]
OURS = {path.stem for path in SOURCE.glob("*.py")}
OURS |= {path.parent.name for path in SOURCE.glob("*/__init__.py")}


def import_ours(
    name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0
) -> Any:
    """What an `import` statement does within our files."""
    top = name.partition(".")[0]
    if level or top not in OURS:
        return __import__(name, scope, local, names, level)
    module = __import__(f"{__name__}.{name}", scope, local, names)
    return module if names else sys.modules[f"{__name__}.{top}"]


class Loader(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> Any:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: Any) -> None:
        module.__builtins__ = vars(builtins) | {"__import__": import_ours}
        super().exec_module(module)


sys.meta_path.insert(0, Loader)


def __getattr__(name: str) -> Any:
    if name == "Explainer":
        return import_module(".explain", __name__).Explainer
    raise AttributeError(name)
