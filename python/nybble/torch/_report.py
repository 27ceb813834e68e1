"""What `quantize_` did. Pickles name this module, so it stays here."""

from dataclasses import dataclass

from rich import filesize

from nybble._text import counted, printable, shape_text


@dataclass(frozen=True)
class LayerReport:
    """What was done to one weight of two or more axes."""

    name: str
    """Its key in the `state_dict`."""
    tied: tuple[str, ...]
    """The other keys under which the `state_dict` has the same weight."""
    shape: tuple[int, ...]
    source_bytes: int
    nbytes: int
    reason: str | None = None
    """Why it was left as it was. The fields below are then None."""
    format: str | None = None
    fallback_from: str | None = None
    """The format that was wanted, if its blocks do not divide this weight's rows."""
    activations: str | None = None
    """How its input is rounded, or None for a table that is only looked up."""
    error: float | None = None
    """RMS(stored - original) / RMS(original)."""
    calibration_tokens: int | None = None
    """How many rows of input calibration saw, if it was fitted to them."""
    column_scales: bool = False
    """Whether calibration gave it a scale for each input."""
    uncalibrated: str | None = None
    """Why it got the plain search, though there was calibration."""

    def _outcome(self) -> str:
        tied = f"; tied to {', '.join(self.tied)}" if self.tied else ""
        if self.error is None:
            return f"left: {self.reason}{tied}"
        wanted = f" (for {self.fallback_from})" if self.fallback_from else ""
        mode = f", {self.activations} activations" if self.activations else ""
        return f"{self.format}{wanted}{mode}, {self.error:.2%} RMS error{self._calibration()}{tied}"

    def _calibration(self) -> str:
        if self.calibration_tokens:
            return f", calibrated on {self.calibration_tokens} tokens{' with column scales' * self.column_scales}"
        return f"; not calibrated: {self.uncalibrated}" if self.uncalibrated else ""


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """The result of `quantize_`. Printing it gives a line for each layer."""

    type: str
    layers: tuple[LayerReport, ...]

    @property
    def quantized(self) -> tuple[LayerReport, ...]:
        return tuple(layer for layer in self.layers if layer.reason is None)

    @property
    def left(self) -> tuple[LayerReport, ...]:
        return tuple(layer for layer in self.layers if layer.reason is not None)

    @property
    def source_bytes(self) -> int:
        return sum(layer.source_bytes for layer in self.layers)

    @property
    def nbytes(self) -> int:
        """What the layers take now, those that were left included."""
        return sum(layer.nbytes for layer in self.layers)

    def _summary(self) -> str:
        done = f"{counted(len(self.quantized), 'weight')} quantized, {len(self.left)} left"
        return f"{self.type}: {done}, {filesize.decimal(self.source_bytes)} -> {filesize.decimal(self.nbytes)}"

    def __repr__(self) -> str:
        return f"<QuantizationReport {self._summary()}>"

    def __str__(self) -> str:
        width = max((len(layer.name) for layer in self.layers), default=0)
        lines = [f"{row.name:{width}}  {shape_text(row.shape):>18}  {row._outcome()}" for row in self.layers]
        return "\n".join([*map(printable, lines), self._summary()])
