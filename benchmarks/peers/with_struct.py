"""What a user would write in plain Python in place of `bf16 encode` and `decode` in a pipe."""

import struct
import sys


def encode():
    for line in sys.stdin:
        (word,) = struct.unpack("<I", struct.pack("<f", float(line)))
        sys.stdout.write(f"0x{(word + 0x7FFF + (word >> 16 & 1)) >> 16:04X}\n")


def decode():
    for line in sys.stdin:
        (value,) = struct.unpack("<f", struct.pack("<I", int(line, 16) << 16))
        sys.stdout.write(f"{value}\n")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
