"""Compile the stub. `python -m tests.cuda_stub.build DIRECTORY` prints the environment variables that preload it."""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import onnxruntime

PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
STUB = Path(__file__).with_name("stub.c")
DRIVER, CUDNN = "libcuda.so.1", "libcudnn.so.9"
LIBRARY_CALLS = {
    "cublasCreate_v2|cudnnCreate": "stub_create_handle(a, 0)",
    "cublasSetStream_v2|cudnnSetStream": "stub_set_stream(a, b)",
    r"cublas[A-Z]?([Gg]emm|gemv|geam|copy|axpy|scal)\w*": "stub_count_library_call(a, 0)",
    "cudnn(ReduceTensor|SoftmaxForward|AddTensor|OpTensor|ActivationForward)": "stub_count_library_call(a, 0)",
    "cublasLtMatmul": "stub_count_library_call(0, 0)",
}


def build(output_directory):
    """Compile the stub libraries into `output_directory`, and return the environment variables that preload them.

    The provider's dependencies contain only no-op functions. The driver, which includes stub.c, is preloaded first.
    """
    include_directory = importlib.metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    symbols_by_library = {DRIVER: set(), "libcurand.so.10": set()}
    for name, library in re.findall(r"U (_*cu\w+)@?(\S*)", _run_command("nm", "-D", "--undefined-only", PROVIDER)):
        symbols_by_library.setdefault(library or DRIVER, set()).add(name)
    symbols_by_library[CUDNN] = {
        name.decode() for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", PROVIDER.read_bytes())
    }
    for library, symbols in symbols_by_library.items():
        # PyTorch's CUDA build installs these libraries and links against them.
        for installed_library in include_directory.parents[1].glob(f"*/lib/{library}"):
            symbols.update(re.findall(r"T (_*cu\w+)", _run_command("nm", "-D", "--defined-only", installed_library)))
        source, version_script = output_directory / f"{library}.c", output_directory / f"{library}.map"
        source.write_text("".join(map(_generate_function, symbols)))
        version_script.write_text(f"{library} {{ global: *; }};")
        if library == DRIVER:
            _compile_library(
                output_directory / library,
                STUB,
                source,
                _write_driver_fallbacks(output_directory, include_directory, symbols),
                f"-I{include_directory}",
            )
        else:
            _compile_library(output_directory / library, source, f"-Wl,--version-script={version_script}")
    return {"LD_PRELOAD": " ".join(str(output_directory / library) for library in symbols_by_library)}


def _generate_function(name):
    """Return C source for a weak `name`, which does nothing unless it is one of `LIBRARY_CALLS`."""
    call = next((call for pattern, call in LIBRARY_CALLS.items() if re.fullmatch(pattern, name)), None)
    declaration = f"int {call.partition('(')[0]}(void *, void *);" if call else ""
    return f"{declaration} __attribute__((weak)) int {name}(void *a, void *b) {{ return {call or 0}; }}\n"


def _write_driver_fallbacks(output_directory, include_directory, defined_symbols):
    """Write C fallbacks for the cuda.h functions not in `defined_symbols`. Each reports a fault with its own name."""
    names = (
        set(re.findall(r"CUDAAPI\s+(cu[A-Za-z0-9]+)\s*\(", (include_directory / "cuda.h").read_text()))
        - defined_symbols
    )
    lines = [f'__attribute__((weak)) int {name}() {{ return stub_fault("{name} is missing"); }}' for name in names]
    (source := output_directory / "rest.c").write_text("\n".join(["int stub_fault(const char *);", *lines]))
    return source


def _compile_library(library, *arguments):
    _run_command("gcc", "-shared", "-fPIC", "-O1", f"-Wl,-soname,{library.name}", "-o", library, *arguments)


def _run_command(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    for name, value in build(Path(sys.argv[1]).resolve()).items():
        print(f"export {name}='{value}'")
