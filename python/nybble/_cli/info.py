"""`nybble info`: prints what this build and this machine can do."""

import nybble as nb
from nybble import _core
from nybble._cli.tables import print_table
from nybble._models.conversion import mixes
from nybble._models.conversion.architectures import ARCHITECTURES


def main() -> None:
    rows = {
        "version": nb.__version__,
        "instruction set": nb.instruction_set(),
        "threads": str(nb.get_num_threads()),
        "devices": " ".join(nb.devices()),
        "formats": " ".join(mixes.format_names()),
        "conversion types": " ".join(mixes.mixes()),
        "architectures": " ".join(sorted({architecture.name for architecture in ARCHITECTURES})),
    }
    print_table(("", ""), rows.items())
    print()
    kernels = (
        [_core.device_name(device), name, f"{tile_rows} x {tile_outputs}", purpose]
        for device in _core.devices()
        for name, purpose, tile_rows, tile_outputs in _core.kernels(device)
    )
    print_table(("device", "kernel", "rows x outputs", "for"), kernels)
