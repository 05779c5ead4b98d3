import inspect
import sys
from pathlib import Path

import shoal

ROOT = Path(__file__).parents[2]


def test_the_type_stub_is_that_of_the_bindings(run):
    written = run(sys.executable, ROOT / "scripts/stubs.py", Path(shoal._core.__file__).parent)
    assert written == (ROOT / "python/shoal/_core.pyi").read_text(), "run `make stubs`"


def public_names(module):
    defined = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
    for name in getattr(module, "__all__", [name for name in defined if not name.startswith("_")]):
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from public_names(value)


def test_everything_public_has_a_docstring():
    documented = {
        name: bool(value.__doc__)
        for name, value in public_names(shoal)
        if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    }
    assert len(documented) > 400
    assert [name for name, has_one in documented.items() if not has_one] == []


def test_the_module_and_the_command_have_one_version(run):
    assert shoal.__version__ in run("shoal", "--version")
