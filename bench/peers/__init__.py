"""Other libraries' kernels, on nybble's weights.

Each module has `products(q, x, copies, threads)`, which yields a Product for each way that the library has to compute
`x @ q.T`. Only the fastest counts.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

Product: TypeAlias = Callable[[], NDArray[Any]]
"""Multiplies by each copy of the weights in turn, and returns at least the first row of one result."""
