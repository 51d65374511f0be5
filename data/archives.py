"""Zip and tar files, which are unpacked into the cache."""

import re
import tarfile
import zipfile
from pathlib import Path

from data.files import cached, content_hash, explaining
from data.formats import open_bytes
from utils import UserError


def unpacked(archive: Path, cache: Path) -> Path:
    """A zip or tar file, as a folder."""

    def unpack(to: Path) -> None:
        to.mkdir()
        with explaining(f"{archive} cannot be unpacked", "fetch it again, make room, or unpack it yourself"):
            if archive.suffix.lower() in (".zip", ".npz"):
                zipfile.ZipFile(archive).extractall(to)
            else:
                with open_bytes(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tarred:
                    tarred.extractall(to, filter="data")  # which refuses names and links that lead out of `to`
        # Beside the ids there is often a mask or a list of offsets, and nothing tells which is which.
        names = sorted(file.stem for file in to.iterdir())
        if archive.suffix == ".npz" and names[1:] and names != ["train", "val"]:
            raise UserError(f"{archive} holds the arrays {', '.join(names)}; save the one to train on with numpy.save")
        if (to / archive.name).is_file():  # pandas names the file in a.csv.tar.gz so too
            (to / archive.name).rename(to / re.sub(r"\.(tar(\.\w+)?|tgz|zip)$", "", archive.name))

    return cached(cache / content_hash([archive], cache) / f"{archive.name}.unpacked", unpack)
