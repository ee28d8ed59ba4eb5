"""Fills .gpu/ for a GPU machine that has torch and no network: python -m benchmarks.gpu.pack [HOST]

HOST lists that machine's packages. The others are copied from this environment, so both need the same processor
architecture and minor version of Python.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from benchmarks.gpu.check import ROOT, TE
from benchmarks.gpu.packages import Host, missing_from, read_host
from benchmarks.gpu.steps import NOVELS, PEER
from benchmarks.gpu.te_build import blank_other_gpus

BUNDLE = ROOT / ".gpu"
MAX_BYTES = 64 << 20
"""For the bundle and the checkout together."""
XZ_PRESET = 3


def installed_files(names: Iterable[str]) -> Iterator[tuple[Path, str]]:
    """Yields the files of installed packages, each with its path under site-packages."""
    for name in names:
        for file in metadata.files(name) or ():
            if file.parts[0] != "..":
                yield Path(file.locate()), str(file)


def folder_files(folder: Path) -> Iterator[tuple[Path, str]]:
    return ((path, str(path.relative_to(folder))) for path in sorted(folder.rglob("*")) if path.is_file())


def files_missing_from(host: Host, folder: Path) -> list[tuple[Path, str]]:
    """Returns the files of a folder of installed packages, without those of the packages that the host has."""
    on_host = {
        str(file)
        for package in metadata.distributions(path=[str(folder)])
        if canonicalize_name(package.name) in host
        for file in package.files or ()
    }
    return [(path, name) for path, name in folder_files(folder) if name not in on_host]


def write_archive(name: str, files: Iterable[tuple[Path, str]]) -> None:
    with tarfile.open(BUNDLE / f"{name}.tar.xz", "w:xz", preset=XZ_PRESET, dereference=True) as archive:
        for path, inner_path in files:
            if path.suffix != ".pyc":
                archive.add(path, inner_path)


def pack_transformer_engine(host: Host, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch) / TE)
        blank_other_gpus(next(copy.rglob("libtransformer_engine.so")))
        write_archive(TE, files_missing_from(host, copy))


def checkout_bytes() -> int:
    names = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    return sum(path.stat().st_size for name in names.split("\0") if (path := ROOT / name).is_file())


def main(host: Host) -> None:
    shutil.rmtree(BUNDLE, ignore_errors=True)
    (BUNDLE / "data" / NOVELS).parent.mkdir(parents=True)
    missing = missing_from(host)
    print(f"Packing {', '.join(missing)}.")
    write_archive("site", installed_files(missing))
    novels = Path(os.environ.get("MIDTRAIN_DATA", "../shared/data")) / NOVELS
    optional_parts = {
        ROOT / ".peers" / PEER: lambda folder: write_archive(PEER, files_missing_from(host, folder)),
        ROOT / ".peers" / TE: lambda folder: pack_transformer_engine(host, folder),
        novels: lambda path: shutil.copyfile(path, BUNDLE / "data" / NOVELS),
    }
    for path, pack in optional_parts.items():
        if path.exists():
            pack(path)
        else:
            print(f"Note: {path} is missing, so the cases that need it will not run.")
    sizes = {name: path.stat().st_size for path, name in folder_files(BUNDLE)} | {"the checkout": checkout_bytes()}
    for name, size in (sizes | {"in all": sum(sizes.values())}).items():
        print(f"{size / 2**20:5.1f} MiB  {name}")
    if sum(sizes.values()) >= MAX_BYTES:
        sys.exit(f"That is over {MAX_BYTES >> 20} MiB. Delete a part of {BUNDLE} that your checks do not need.")


if __name__ == "__main__":
    main(read_host(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("host.txt")))
