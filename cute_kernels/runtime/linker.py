"""Links compiled kernels into a bundle."""

import dataclasses
import json
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from .bundle import MANIFEST, TRAILER, Manifest
from .compiler import sources_fingerprint

# Kernels call this when a launch fails, and the static runtime of DSL 4.8 lacks it.
_ERROR_REPORTER = """
const char *cudaGetErrorString(int);
__attribute__((weak))
void CuteDSLRT_TVMFFISetRaisedCudaError(void (*set)(const char *, const char **, int), int code) {
    const char *parts[] = {"CUDA error: ", cudaGetErrorString(code)};
    set("RuntimeError", parts, 2);
}
"""
# All else is hidden, so that two bundles in a process don't share any state.
_EXPORTS = f"{{ global: __tvm_ffi_*; {MANIFEST}; local: *; }};"


def link(objects: Iterable[bytes], archs: Sequence[str], path: Path) -> Manifest:
    """The library leaves CUDA's runtime to torch, whose version may differ from the DSL's."""
    import cutlass
    import tvm_ffi
    from cutlass.cute.export.aot_config import get_libdir

    # Beside the target, so that it can be renamed over one that a process has mapped.
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        folder, files = Path(name), list[str]()
        for code in objects:
            files.append(f"{len(files)}.o")
            (folder / files[-1]).write_bytes(code)
        versions = cutlass.__version__, cutlass.CUDA_VERSION.major, tvm_ffi.__version__
        manifest = Manifest(list(archs), len(files), sources_fingerprint(), *versions)
        literal = json.dumps(json.dumps(dataclasses.asdict(manifest)))
        (folder / "glue.c").write_text(f"const char {MANIFEST}[] = {literal};{_ERROR_REPORTER}")
        (folder / "exports").write_text(_EXPORTS)
        (folder / "objects").write_text("\n".join(files))
        runtime = Path(get_libdir(), "libcuda_dialect_runtime_static.a")
        options = "-shared", "-fPIC", "-s", "-Wl,--gc-sections,--version-script=exports", "-o", "bundle.so"
        linked = subprocess.run(
            ["cc", *options, "glue.c", "@objects", runtime], cwd=folder, capture_output=True, text=True
        )
        if linked.returncode:
            raise OSError(f"cc could not link the bundle: {linked.stderr.strip()}")
        with (folder / "bundle.so").open("ab") as file:
            file.write(TRAILER)
        (folder / "bundle.so").replace(path)
    return manifest
