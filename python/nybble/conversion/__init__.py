"""Converts a Hugging Face checkpoint or a float GGUF file to a quantized GGUF file, one tensor at a time."""

from nybble.conversion.pipeline import convert
from nybble.conversion.report import Report, TensorReport

__all__ = ["Report", "TensorReport", "convert"]
