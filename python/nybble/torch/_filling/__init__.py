"""Fills any module from a GGUF file, by the names of its tensors."""
