"""Data at a URL. A password or a query may be a secret, so settings hold a stand-in, and only this file the URL."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from data.files import cached
from data.formats import first_bytes
from utils import UserError, digest, require, say

AS_STORED = {"Accept-Encoding": "identity"}  # so that a range counts the file's own bytes
WEB_PAGE = re.compile(rb"(?is)[^\w<]*(?=<).*<(!doctype html|html|head|body)\b")
URL = re.compile(r"(https?://)([^/?]*@)?([^?]*)(\?.*)?", re.DOTALL)
HIDDEN = "?hidden="  # and then the whole URL's name in the cache
HARMLESS = re.compile(r"\?hidden=[0-9a-f]{24}|([?&]\w+=(true|false|0|1))*")
whole_urls: dict[str, str] = {}  # by their stand-ins


def stand_in(url: re.Match) -> str:
    scheme, login, place, query = url.groups("")
    if re.search(",https?://", query):  # or the others would pass for a part of its secret
        raise UserError(f"""{scheme}{place} is followed by more URLs; write a list, as in train='["URL","URL"]'""")
    if not login and HARMLESS.fullmatch(query):
        return url[0]
    name = f"{scheme}{place}{HIDDEN}{digest(url[0])}"
    whole_urls[name] = url[0]
    return name


def hide_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: hide_secrets(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(hide_secrets, value))
    return URL.sub(stand_in, value) if isinstance(value, str) else value


@contextmanager
def connected(name: str) -> Iterator[str]:
    """Yields the whole URL. The library quotes that in its log and its errors, so neither is passed on as it is."""
    if HIDDEN in name and name not in whole_urls:
        raise UserError(f"{name} is not in the cache, and its secret is not stored; give the whole URL again")
    logging.disable(logging.WARNING)
    try:
        yield whole_urls.get(name, name)
    except Exception as error:  # they share no base class
        reason = re.sub(r"(?s)(for url|\?|\n).*", "", str(error)).strip()
        raise UserError(f"cannot download {name} ({reason}); check the address, or give a local file") from None
    finally:
        logging.disable(logging.NOTSET)


def version_on_server(name: str) -> str:
    """It asks with GET, as a signed URL allows nothing else, and asks again if the server is busy."""
    ask = require("huggingface_hub.utils:http_stream_backoff")
    with connected(name) as url, ask("GET", url, headers=AS_STORED, timeout=30, max_retries=2) as response:
        headers = response.raise_for_status().headers
        return digest(headers.get("ETag") or headers.get("Last-Modified"), headers.get("Content-Length"))


def fetch(name: str, to: Path) -> None:
    """A transfer that is cut goes on from where it stopped."""
    with connected(name) as url, to.open("wb") as file:
        get = partial(require("huggingface_hub.file_download:http_get"), headers=AS_STORED, displayed_filename=name)
        try:
            get(url, file)
        except require("huggingface_hub.errors:HfHubHTTPError"):
            version_on_server(name)  # which waits for a busy server
            get(url, file, resume_size=file.tell())
    if WEB_PAGE.match(first_bytes(to)) and not urlsplit(name).path.endswith((".html", ".htm")):
        raise UserError(f"{name} answers with a web page; give the address of the raw file, or a local file")


def download(name: str, cache: Path, pinned: dict[str, str]) -> Path:
    """The file at that URL or stand-in. Each version is fetched once, and `pinned` keeps a run to its own."""
    folder, file = cache / (name.partition(HIDDEN)[2] or digest(name)), Path(urlsplit(name).path).name or "index"
    try:
        if name not in pinned:
            pinned[name] = version_on_server(name)
    except UserError:
        if not (copies := list(folder.glob(f"*/{glob.escape(file)}"))):
            raise
        say(f"{name} cannot be reached, so its newest copy in the cache is read")
        pinned[name] = max(copies, key=os.path.getmtime).parent.name
    return cached(folder / pinned[name] / file, lambda to: fetch(name, to))
