"""The fuzzers of the readers that are written in Python.

A target is a module with `seeds()`, which gives inputs as bytes, and `check(data, folder)`, which may write into an
empty folder. It raises `Skipped` if the input is refused, and anything else for a finding. A target whose inputs are
*cases* also has `mutate(data, generator)`. The others leave that to libFuzzer, which changes bytes.
"""

TARGETS = ("calibration", "importance", "settings", "tokenizer", "weights")
