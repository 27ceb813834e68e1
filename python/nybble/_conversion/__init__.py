"""Converts a Hugging Face checkpoint or a float GGUF file to a quantized GGUF file, one tensor at a time."""

from nybble._conversion.pipeline import convert
from nybble._conversion.report import ConversionReport, TensorReport

__all__ = ["ConversionReport", "TensorReport", "convert"]
