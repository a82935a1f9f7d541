"""Reads the CUDA driver's entry points from its headers. As a program, it writes a table of them
for the double's cuGetProcAddress(), and a function that refuses for each that the double lacks."""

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


if __name__ == "__main__":
    points = list(read(sys.argv[1]))
    with open(sys.argv[2], "w") as out:
        print('#include "entry_points.h"', file=out)
        for symbol in sorted({each.symbol for each in points}):
            print(f"__attribute__((weak)) int {symbol}(void) {{ return NOT_SUPPORTED; }}", file=out)
        print("const entry_point entry_points[] = {", file=out)
        for each in points:
            print(
                f'{{"{each.name}", {each.version}, {each.per_thread:d}, {each.symbol}}},', file=out
            )
        print("{0}};", file=out)
