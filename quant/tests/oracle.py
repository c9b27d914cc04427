"""Converts standard input with the gguf package: oracle.py decode|encode TYPE."""

import sys

import gguf
import numpy as np

action, name = sys.argv[1:]
weight_type = gguf.GGMLQuantizationType[name]
data = sys.stdin.buffer.read()

with np.errstate(all="ignore"):
    if action == "decode":
        result = gguf.dequantize(np.frombuffer(data, np.uint8), weight_type).astype("<f4")
    else:
        result = gguf.quantize(np.frombuffer(data, "<f4"), weight_type)

sys.stdout.buffer.write(weight_type.value.to_bytes(4, "little") + result.tobytes())
