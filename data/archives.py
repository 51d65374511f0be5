"""Zip and tar files, which are unpacked into the cache."""

import re
import tarfile
import zipfile
from pathlib import Path
from typing import Any

from data.files import cached, content_hash, explaining
from data.formats import open_bytes
from utils import UserError


def extract(tarred: Any, member: tarfile.TarInfo, to: Path) -> None:
    """Only plain files, and only into `to`. tarfile's own filter for that is missing from Debian 12's Python."""
    file = to / member.name
    if not (file.resolve().is_relative_to(to.resolve()) and (member.isfile() or member.isdir())):
        raise OSError(f"{member.name} is a link, or leads out of it")
    if member.isfile():
        file.parent.mkdir(parents=True, exist_ok=True)
        tarred.makefile(member, file)


def unpacked(archive: Path, cache: Path) -> Path:
    """A zip or tar file, as a folder."""

    def unpack(to: Path) -> None:
        to.mkdir()
        with explaining(f"{archive} cannot be unpacked", "fetch it again, make room, or unpack it yourself"):
            if archive.suffix.lower() in (".zip", ".npz"):
                zipfile.ZipFile(archive).extractall(to)
            else:
                with open_bytes(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tarred:
                    for member in tarred:
                        extract(tarred, member, to)
        # Beside the ids there is often a mask or a list of offsets, and nothing tells which is which.
        names = sorted(file.stem for file in to.iterdir())
        if archive.suffix == ".npz" and names[1:] and names != ["train", "val"]:
            raise UserError(f"{archive} holds the arrays {', '.join(names)}; save the one to train on with numpy.save")
        if (to / archive.name).is_file():  # pandas names the file in a.csv.tar.gz so too
            (to / archive.name).rename(to / re.sub(r"\.(tar(\.\w+)?|tgz|zip)$", "", archive.name))

    return cached(cache / content_hash([archive], cache) / f"{archive.name}.unpacked", unpack)
