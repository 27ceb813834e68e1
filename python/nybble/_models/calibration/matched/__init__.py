"""The network of a GGUF file of any architecture, which is run by the transformers model that it was converted from."""
