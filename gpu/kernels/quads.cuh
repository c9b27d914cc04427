// Rows of f32 four columns at a time. A row is padded to whole spans, so its last quad may be read and written whole.
#pragma once
#include "operand.cuh"
#include "reduce.cuh"

using Quad = Packed<f32, 4>;

DEVICE Quad& quad_at(f32* place) { return *reinterpret_cast<Quad*>(place); }
DEVICE Quad quad_at(const f32* place) { return *reinterpret_cast<const Quad*>(place); }
