"""Builds the programs in tests/native, keeping objects between runs."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENGINE = ["csrc/cpu/**/*.cpp", "csrc/plan/*.cpp"]
KERNEL_FLAGS = (ROOT / "csrc" / "compile_flags.txt").read_text().split()


def write_if_changed(path, text):
    """Leaves an equal file's time alone, so that ninja does not rebuild from it."""
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def build(name, patterns, compiler="g++", flags=(), libraries=()):
    folder = ROOT / "build" / "native" / name
    folder.mkdir(parents=True, exist_ok=True)
    sources = [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    objects = {path: "_".join(path.relative_to(ROOT).parts) + ".o" for path in sources}
    options = " ".join(["-std=c++17", "-Werror", *KERNEL_FLAGS, *flags, "-I../../../csrc"])
    lines = [
        "rule compile",
        f"  command = {compiler} {options} -MMD -MF $out.d -x c++ -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = {compiler} {options} $in {' '.join(map(str, libraries))} -o $out",
        *(
            f"build {obj}: compile ../../../{path.relative_to(ROOT)}"
            for path, obj in objects.items()
        ),
        f"build program: link {' '.join(objects.values())}",
    ]
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    result = subprocess.run(["ninja", "-C", folder], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
    return folder / "program"
