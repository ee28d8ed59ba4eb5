"""Installs Transformer Engine in a folder, with g++ and no GPU: python -m benchmarks.gpu.te_build FOLDER

Its own build of the torch extension compiles each source file alone. This one compiles them as one unit.
"""

import re
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

VERSION = "2.12.0"
"""That of NVIDIA's 26.02 image. 2.21 needs a newer cuBLAS than torch 2.11 brings."""
FATBIN_MAGIC = 0xBA55ED50
MACHINE_CODE = 2
HOPPER = 90
PIP_DOWNLOAD = [Path(__file__).parents[2] / ".bootstrap/bin/python", "-m", "pip", "download", "--quiet", "--no-deps"]


def blank_other_gpus(library: Path) -> None:
    """Zeroes a library's kernels for every architecture but Hopper, so that they compress to nothing."""
    content = bytearray(library.read_bytes())
    sections = subprocess.check_output(["readelf", "-SW", library], text=True)
    (fields,) = re.findall(r"\.nv_fatbin\s+PROGBITS\s+\w+\s+(\w+)\s+(\w+)", sections)
    position, section_size = (int(field, 16) for field in fields)
    section_end = position + section_size
    while position < section_end:
        magic, _, header_size, size = struct.unpack_from("<IHHQ", content, position)
        if magic != FATBIN_MAGIC:
            position += 8
            continue
        entry = position + header_size
        position = entry + size
        while entry < position:
            kind, _, header_size, size = struct.unpack_from("<HHIQ", content, entry)
            (architecture,) = struct.unpack_from("<I", content, entry + 28)
            entry += header_size + size
            if (kind, architecture) != (MACHINE_CODE, HOPPER):
                content[entry - size : entry] = bytes(size)
    library.write_bytes(content)


def build_torch_extension(scratch: Path, target: Path) -> None:
    # pip unpacks the sources, and then fails to read their metadata, which needs torch.
    options = ["--no-binary", ":all:", "--no-build-isolation", "--no-clean", f"transformer-engine-torch=={VERSION}"]
    subprocess.run(["env", f"TMPDIR={scratch}", *PIP_DOWNLOAD, *options], cwd=scratch, capture_output=True)
    source = next(scratch.glob("pip-download-*/transformer-engine-torch*"))
    (source / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in sorted(source.glob("csrc/**/*.cpp"))))
    site = Path(sysconfig.get_path("purelib"))
    includes = [
        *("csrc", "common_headers", "common_headers/common", "common_headers/common/include"),
        "/usr/local/cuda/include",
        *(site / "torch/include", site / "torch/include/torch/csrc/api/include", sysconfig.get_path("include")),
        *(site / "nvidia" / name / "include" for name in ("cu13", "cudnn", "nccl")),
    ]
    flags = "-std=c++17 -O1 -w -s -fPIC -shared -fvisibility=hidden -DTORCH_EXTENSION_NAME=transformer_engine_torch"
    libraries = [
        f"-L{site}/torch/lib",
        "-lc10",
        "-ltorch",
        "-ltorch_cpu",
        "-ltorch_python",
        "-lc10_cuda",
        "-ltorch_cuda",
    ]
    command = ["g++", *flags.split(), *(f"-I{path}" for path in includes), "all.cpp", *libraries, "-o", target]
    subprocess.run(command, cwd=source, check=True)


def main(folder: Path) -> None:
    """The folder appears only once all is built, since the checks take it for an installation."""
    wheels = [f"transformer-engine=={VERSION}", f"transformer-engine-cu13=={VERSION}"]
    wheels += ["nvdlfw-inspect", "importlib-metadata", "zipp", "einops", "onnx", "onnx-ir", "onnxscript", "ml-dtypes"]
    python = f"--python-version={sysconfig.get_python_version()}"
    platforms = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (28, 27, 26, 17)]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        subprocess.run([*PIP_DOWNLOAD, "--only-binary=:all:", python, *platforms, "-d", scratch, *wheels], check=True)
        for wheel in scratch.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch / "site")
        package = scratch / "site/transformer_engine"
        shutil.rmtree(package / "jax")
        extension = f"transformer_engine_torch{sysconfig.get_config_var('EXT_SUFFIX')}"
        build_torch_extension(scratch, package / "wheel_lib" / extension)
        folder.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(scratch / "site", folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
