"""Builds a wheel from the sdist, installs it outside the checkout, and serves a model from it.

Run it with .venv's Python, which lends its dependencies to the new environment, but not its warmstate.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(*command: object, cwd: Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    words = list(map(str, command))
    return subprocess.run(words, cwd=cwd, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def copy_tracked(source: Path) -> None:
    """Leaves out what earlier builds made, which would hide a gap in the manifest."""
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name, follow_symlinks=False)


def package_files(source: Path) -> set[str]:
    """All that the package's folders hold, but for the C++ sources."""
    walk = os.walk(source / "src", followlinks=True)
    paths = (Path(folder, name).relative_to(source / "src") for folder, _, names in walk for name in names)
    return {path.as_posix() for path in paths if "csrc" not in path.parts}


def build_wheel(source: Path, out: Path) -> Path:
    run(sys.executable, "-c", "import sys, setuptools.build_meta as b; b.build_sdist(sys.argv[1])", out, cwd=source)
    [sdist] = out.glob("*.tar.gz")
    run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", sdist, cwd=out)
    [wheel] = out.glob("*.whl")
    return wheel


def compare_contents(wheel: Path, wanted: set[str]) -> None:
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith(".so")}
    if held != wanted:
        sys.exit(f"the wheel lacks {sorted(wanted - held)}, and should not hold {sorted(held - wanted)}")


def install(wheel: Path, prefix: Path) -> None:
    venv.create(prefix, symlinks=True)
    run(*PIP, "--python", prefix / "bin/python", "install", "--no-deps", "--no-compile", wheel, cwd=prefix)
    # Python reads no .pth file in a folder that it was given by one, so the editable install stays out.
    [site_packages] = prefix.glob("lib/python*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="warmstate-wheel-") as name:
        source, out, prefix = (Path(name).resolve() / part for part in ("source", "dist", "env"))
        copy_tracked(source)
        wanted = package_files(source)
        wheel = build_wheel(source, out)
        shutil.rmtree(source)
        compare_contents(wheel, wanted)
        install(wheel, prefix)
        run(prefix / "bin/warmstate", "--help", cwd=out)
        print(wheel.name, run(prefix / "bin/python", ROOT / ".ci/serve_installed.py", cwd=out), end="")


if __name__ == "__main__":
    main()
