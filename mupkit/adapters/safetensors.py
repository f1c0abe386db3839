"""Export from the user's own script, without any rank holding the whole model."""

from pathlib import Path

from torch import nn

from mupkit.engines import world
from mupkit.errors import MupkitError
from mupkit.scaling.model.patch import plan_of
from mupkit.scaling.model.sharded_export import FILES, SHARD_BYTES, stream
from mupkit.util.files import PathLike
from mupkit.util.ranks import gather


def export_safetensors(
    model: nn.Module, folder: PathLike, *, shard_bytes: int = SHARD_BYTES
) -> None:
    """Write the plain model's weights as sharded safetensors. Call it on every rank.

    One tensor is gathered at a time, and rank 0 writes. A tied tensor has its first name only.

    Args:
        model: From `parametrize` or `apply_plan`; it may be wrapped, or under ZeRO 3 or FSDP2.
        folder: Gets the files and their index. With a `config.json`, `from_pretrained` reads it.
        shard_bytes: The most that a file holds, unless one tensor is larger.

    Raises:
        MupkitError: As `export_state_dict` does, and if the folder holds such files already.

    Example:
        >>> import mupkit, os
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> mupkit.export_safetensors(mupkit.parametrize(build, 128, 32), "weights")
        >>> sorted(os.listdir("weights"))
        ['model-00001-of-00001.safetensors', 'model.safetensors.index.json']
    """
    plan_of(model)
    folder = Path(folder)
    failure = None
    if gather(any(folder.glob(FILES)))[0]:
        raise MupkitError(f"{folder} holds safetensors weights already. Choose another folder.")
    finish = stream(model, folder, shard_bytes)
    with world.working_apart():
        try:
            if finish:
                finish()
        except MupkitError as error:
            failure = str(error)
            for file in folder.glob(FILES):
                file.unlink()
    if failure := gather(failure)[0]:
        raise MupkitError(failure)
