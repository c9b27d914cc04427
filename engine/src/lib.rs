//! Fast inference for quantized language models.
