"""Fetching a data file from a URL."""

import shutil
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

from data.files import cached, explaining


def download(url: str, folder: Path) -> Path:
    """The file at `url`, fetched into `folder` once."""

    def fetch(to: Path) -> None:
        with (
            explaining(f"cannot download {url}", "check the address, or give a local file"),
            urlopen(url, timeout=60) as response,
            to.open("wb") as file,
        ):
            shutil.copyfileobj(response, file)
            if response.length:
                raise OSError("the transfer broke off")

    return cached(folder / (Path(urlsplit(url).path).name or "index"), fetch)
