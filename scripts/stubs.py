"""stubs.py FOLDER: prints the type stub of the module `_core` that was built into FOLDER."""

import importlib
import sys

from nanobind.stubgen import StubGen

HEADER = "# Written by `make stubs`.\n\nfrom shoal.numpy._methods import ArrayMethods\n"


def main() -> None:
    # By itself the module lacks the methods that the package sets, whose types are in their own source.
    sys.path.append(sys.argv[1])
    module = importlib.import_module("_core")
    generator = StubGen(module)
    generator.put(module)
    stub = generator.get().replace("class Array:", "class Array(ArrayMethods):")
    print(HEADER + stub.replace("os.PathLike", "os.PathLike[str]"), end="")


if __name__ == "__main__":
    main()
