"""Reads the CUDA driver's entry points from its headers. As a program, it writes a table of them
for the double's cuGetProcAddress(); and for the driver, the runtime and NVML, a function that
refuses for each that the double lacks."""

import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple


class EntryPoint(NamedTuple):
    symbol: str
    name: str
    version: int
    per_thread: bool
    parameters: list[str]


def read(headers):
    text = (Path(headers) / "cudaTypedefs.h").read_text()
    found = set(re.findall(r"\*\s*PFN_(cu\w+?)_v(\d+)(_ptds|_ptsz|)\)\((.*?)\);", text, re.DOTALL))
    versions = defaultdict(set)
    for name, version, stream, _ in found:
        versions[name] |= set() if stream else {int(version)}
    for name, version, stream, parameters in sorted(found):
        number = sum(each <= int(version) for each in versions[name])
        symbol = name + (f"_v{number}" if number > 1 else "") + stream
        yield EntryPoint(symbol, name, int(version), bool(stream), parameters.split(","))


def driver_source(headers):
    points = list(read(headers))
    yield '#include "entry_points.h"'
    for symbol in sorted({each.symbol for each in points}):
        yield f"__attribute__((weak)) int {symbol}(void) {{ return NOT_SUPPORTED; }}"
    yield "const entry_point entry_points[] = {"
    for each in points:
        yield f'{{"{each.name}", {each.version}, {each.per_thread:d}, {each.symbol}}},'
    yield "{0}};"


def runtime_source(headers):
    text = (Path(headers) / "cuda_runtime_api.h").read_text()
    names = {*re.findall(r"CUDARTAPI (cuda\w+)\(", text), "cudaProfilerStart", "cudaProfilerStop"}
    yield "int runtime_refuse(const char *name);"
    for name in sorted(names):
        yield f'__attribute__((weak)) int {name}(void) {{ return runtime_refuse("{name}"); }}'


def nvml_source(headers):
    text = (Path(headers) / "nvml.h").read_text()
    for name in sorted(set(re.findall(r"DECLDIR (nvml\w+) ?\(", text))):
        yield f"__attribute__((weak)) int {name}(void) {{ return 3; /* not supported */ }}"


if __name__ == "__main__":
    for source in driver_source, runtime_source, nvml_source:
        Path(f"{source.__name__}.c").write_text("\n".join(source(sys.argv[1])) + "\n")
