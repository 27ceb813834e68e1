"""Runs a float model on text, a block at a time, to quantize it better or to judge a file. Needs the `models` extra.

The ratios beside the constants are measured as `nybble.torch._calibration` says.
"""

import nybble.torch  # noqa: F401  (Its error says what to install.)
