"""Counts the instructions in the main loop of each kernel for the tensor cores, and fails if one passes its budget.

It reads machine code, so it needs no GPU. cuobjdump and nvdisasm must be on the PATH.

Usage: count_instructions.py OBJECT...
"""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

TABLE = Path(__file__).resolve().parents[2] / "src/backends/cuda/product/kernels.cuh"
ARCHITECTURE = "sm_90"

# Q4_K with an x of f16 may take this many instructions for each 16 x 16 weights, or for each mma if that allows more.
# docs/device-kernels.md derives them.
FOR_EACH_FRAGMENT = 32
FOR_EACH_MMA = 4.5

# The other kernels may take a multiple of that. The dearest ways to decode a level are to look it up in a table, and to
# take it out of a number in base 3.
HALF_TYPES = {1: "f16", 30: "bf16"}
DEAR_FORMATS = ("Iq4Nl", "Iq4Xs", "Mxfp4", "Tq10")
FORMAT_NAMES = {
    "NibbleFormat<2,": "Q40",
    "NibbleFormat<3,": "Q41",
    "NibbleFormat<6,": "Q50",
    "NibbleFormat<7,": "Q51",
    "OffsetKFormat<12,": "Q4K",
    "OffsetKFormat<13,": "Q5K",
    "CodesInOrder<41,": "Q10",
    "CodesInOrder<42,": "Q20",  # TQ2_0 takes its kernels
    "TritKind": "Tq10",
    "Float8Kind": "F8E4M3",
    "AffineKind<4, false": "Int4",
    "AffineKind<4, true": "Int4Offsets",
    "AffineKind<8, false": "Int8",
    "AffineKind<8, true": "Int8Offsets",
}
# A count that did not find these has misread the listing.
EXPECTED_FORMATS = ("Q4K", "Q5K", "Q6K", "Q80", "Iq1S", "Iq2Xxs", "Iq3S", "Tq10", "Q10", "Q20", "Nvfp4", "F8E4M3")


def allowance(format, x_type):
    if (format, x_type) == ("Q4K", "f16"):
        return 1
    return 1.75 if format in DEAR_FORMATS else 1.5


def output(*command, text=None):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def main_loop(function):
    """The opcodes of the shortest loop that uses the tensor cores, with all that a branch within it may skip."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(\w+)(.*?);", function)
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines]
    loops = [
        Counter(opcode for address, opcode, _ in code if int(target[1], 16) <= address <= end)
        for end, jump, operands in code
        if jump == "BRA" and (target := re.search(r"0x([0-9a-f]+)", operands)) and int(target[1], 16) < end
    ]
    return min((loop for loop in loops if loop["HMMA"]), key=Counter.total)


def counted_kernels(objects):
    """Gives the format, the type of x, the kernel's name and its main loop, for each kernel that takes f16 or bf16."""
    names = re.findall(r'^\s*mma(?:_f32)?\("(\w+)"', TABLE.read_text(), re.MULTILINE)
    listings = [output("cuobjdump", "-sass", "-arch", ARCHITECTURE, path) for path in objects]
    functions = [function for listing in listings for function in listing.split("Function : ")[1:]]
    signatures = output("c++filt", text="\n".join(function.split()[0] for function in functions)).splitlines()
    for signature, function in zip(signatures, functions, strict=True):
        found = re.search(r"multiply_tiles<(.*), (\d+), (\d+)>", signature)
        if found and int(found[2]) in HALF_TYPES:
            known = [name for pattern, name in FORMAT_NAMES.items() if pattern in found[1]]
            format = known[0] if known else re.findall(r"\w+", found[1])[-1]
            yield format, HALF_TYPES[int(found[2])], names[int(found[3])], main_loop(function)


def main(objects):
    faults = []
    seen = set()
    print(f"{'format':12} {'x':5} {'kernel':12} {'loop':>5} {'16 x 16':>8} {'budget':>7} {'mma':>6}")
    for format, x_type, kernel, loop in sorted(counted_kernels(objects), key=lambda each: each[:3]):
        mmas_for_each_fragment = int(re.search(r"\d+", kernel)[0]) // 8
        for_each_fragment = loop.total() / loop["HMMA"] * mmas_for_each_fragment
        budget = allowance(format, x_type) * max(FOR_EACH_FRAGMENT, FOR_EACH_MMA * mmas_for_each_fragment)
        counts = f"{loop.total():5} {for_each_fragment:8.1f} {budget:7.1f} {loop.total() / loop['HMMA']:6.2f}"
        print(f"{format:12} {x_type:5} {kernel:12} {counts}")
        seen.add((format, x_type))
        if for_each_fragment > budget:
            faults.append(f"{kernel} passes its budget for {format} and {x_type}")
        if not (loop["LDGSTS"] and loop["BAR"]):
            faults.append(f"the loop of {kernel} for {format} and {x_type} does not fetch, so its count is too low")
    faults += [f"{name} has no kernels" for name in EXPECTED_FORMATS if (name, "f16") not in seen]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main(sys.argv[1:])
