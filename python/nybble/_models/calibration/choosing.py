"""Chooses how a source is run: by its family's table if it has one, or else by its original's modules."""

from nybble._gguf import PathLike
from nybble._models.calibration.family import FamilyNetwork
from nybble._models.calibration.matched.network import MatchedNetwork
from nybble._models.calibration.network import Network
from nybble._models.conversion.source import Source


def network_of(source: Source, original: PathLike | None) -> Network:
    try:
        return FamilyNetwork(source)
    except ValueError as error:
        if original is None:
            raise ValueError(
                f"{error}. Calibrating and fitting a size run the model: name the one that this file was converted "
                "from with --original (in Python, original=). A type, overrides and an importance file (--imatrix) "
                "work for any"
            ) from error
    return MatchedNetwork(source, original)
