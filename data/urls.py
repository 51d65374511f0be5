"""Data at a URL. A password or a query may be a secret, so settings hold a stand-in, and only this file the URL."""

import base64
import re
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from data.files import cached, explaining
from utils import UserError, digest, require

URL = re.compile(r"(https?://)([^/?]*@)?([^?]*)(\?.*)?", re.DOTALL)
HIDDEN = "?hidden="  # and then the whole URL's name in the cache
HARMLESS = re.compile(r"\?hidden=[0-9a-f]{24}|([?&]\w+=(true|false|0|1))*")
whole_urls: dict[str, str] = {}  # by their stand-ins


def stand_in(url: re.Match) -> str:
    scheme, login, place, query = url.groups("")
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


def fetch(name: str, to: Path) -> None:
    if HIDDEN in name and name not in whole_urls:
        raise UserError(f"{name} is not in the cache, and its secret is not stored; give the whole URL again")
    url = urlsplit(whole_urls.get(name, name))
    login, _, host = url.netloc.rpartition("@")
    web = require("urllib.request")
    request = web.Request(url._replace(netloc=host).geturl())
    if login:
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(unquote(login).encode()).decode()}")
    with explaining(f"cannot download {name}", "check the address, or give a local file"), to.open("wb") as file:
        try:
            response = web.urlopen(request, timeout=60)
        except Exception as error:  # some quote the address
            raise OSError(str(error).partition("?")[0]) from None
        shutil.copyfileobj(response, file)
        if response.length:
            raise OSError("the transfer broke off")


def download(name: str, cache: Path) -> Path:
    """The file at that URL or stand-in, fetched once."""
    folder = cache / (name.partition(HIDDEN)[2] or digest(name))
    return cached(folder / (Path(urlsplit(name).path).name or "index"), lambda to: fetch(name, to))
