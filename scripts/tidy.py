"""Runs clang-tidy on every source of a build, except those that it has passed before.

A pass is remembered under a hash of all that can change the verdict: the tool, its settings, the compile
command, and every file that the source includes. Paths are hashed relative to the checkout, so that all
checkouts on a machine share one cache.
"""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shoal" / "clang-tidy"
KEEP_SECONDS = 30 * 24 * 3600
# The commands are GCC's, and the compiler's own warnings are the build's business.
TIDY = ["clang-tidy-22", "--quiet", "--extra-arg=-w"]


def output_of(command: list[str]) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def included_files(database: Path, jobs: int) -> dict[Path, set[Path]]:
    """For each source, the files that compiling it reads, itself included."""
    rules = output_of(["clang-scan-deps-22", f"--compilation-database={database}", "-j", str(jobs)])
    included: dict[Path, set[Path]] = {}
    for rule in rules.replace("\\\n", " ").splitlines():
        files = [Path(name) for name in shlex.split(rule.partition(": ")[2])]
        included.setdefault(files[0].resolve(), set()).update(files)
    return included


def cache_entry(source: Path, command: str, included: set[Path], version: str) -> Path:
    settings = {folder / ".clang-tidy" for folder in source.parents if folder.is_relative_to(ROOT)}
    files = included | {path for path in settings if path.exists()}
    parts = [version, *TIDY, command, *(f"{path} {digest(path)}" for path in files)]
    portable = sorted(part.replace(str(ROOT), ".") for part in parts)
    return CACHE / hashlib.sha256("\n".join(portable).encode()).hexdigest()


def check(build: Path, source: Path, entry: Path) -> bool:
    start = time.monotonic()
    result = subprocess.run([*TIDY, "-p", str(build), str(source)], capture_output=True, text=True)
    passed = result.returncode == 0
    findings = "" if passed else f"\n{result.stdout}{result.stderr}"
    print(f"clang-tidy {os.path.relpath(source)} ({time.monotonic() - start:.0f} s){findings}", flush=True)
    if passed:
        entry.touch()
    return passed


def forget_unused() -> None:
    for entry in CACHE.iterdir():
        if entry.stat().st_mtime < time.time() - KEEP_SECONDS:
            entry.unlink(missing_ok=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("paths", type=Path, nargs="*", default=[ROOT], help="only these files or folders")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()

    database = options.build / "compile_commands.json"
    commands = {
        source: unit["command"]
        for unit in json.loads(database.read_text())
        if any((source := Path(unit["file"]).resolve()).is_relative_to(p.resolve()) for p in options.paths)
        # Generated sources, and those of nanobind, are not the project's.
        and not any(source.is_relative_to(folder.resolve()) for folder in (options.build, ROOT / ".cache"))
    }
    if not commands:
        parser.error(f"{database} lists no source under the given paths")
    included = included_files(database, options.jobs)
    version = output_of([TIDY[0], "--version"]).splitlines()[0]

    CACHE.mkdir(parents=True, exist_ok=True)
    changed = {}
    for source, command in commands.items():
        entry = cache_entry(source, command, included[source], version)
        if entry.exists():
            entry.touch()
        else:
            changed[source] = entry
    forget_unused()

    with ThreadPoolExecutor(options.jobs) as pool:
        verdicts = list(pool.map(functools.partial(check, options.build), changed, changed.values()))
    unchanged, failed = len(commands) - len(changed), verdicts.count(False)
    print(f"clang-tidy: {unchanged} unchanged, {len(changed)} checked, {failed} with findings")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
