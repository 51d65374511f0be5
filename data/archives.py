"""Zip and tar files, which are unpacked into the cache and then read as a folder."""

import lzma
import re
import tarfile
import zipfile
import zlib
from pathlib import Path

from data.files import cached, content_hash, explaining
from data.formats import open_bytes
from utils import UserError

DAMAGED = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def check_arrays(archive: Path, names: list[str]) -> None:
    """Beside the ids there is often a mask or a list of offsets, and nothing tells which is which."""
    if archive.suffix.lower() == ".npz" and len(names) > 1 and set(names) != {"train.npy", "val.npy"}:
        arrays = ", ".join(name.removesuffix(".npy") for name in names[:8])
        raise UserError(f"{archive} holds the arrays {arrays}; save the one to train on alone, with numpy.save")


def unpacked(archive: Path, cache: Path) -> Path:
    def unpack(to: Path) -> None:
        to.mkdir()
        with explaining(f"{archive} cannot be unpacked", "fetch it again, or unpack it yourself", DAMAGED):
            if archive.suffix.lower() in (".zip", ".npz"):
                with zipfile.ZipFile(archive) as zipped:
                    check_arrays(archive, zipped.namelist())
                    zipped.extractall(to)
            else:
                with open_bytes(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tarred:
                    tarred.extractall(to, filter="data")  # which refuses names and links that lead out of `to`
            if (to / archive.name).is_file():  # pandas names the file in a.csv.tar.gz so too
                (to / archive.name).rename(to / re.sub(r"\.(tar(\.\w+)?|tgz|zip)$", "", archive.name))

    return cached(cache / content_hash([archive], cache) / f"{archive.name}.unpacked", unpack)
