"""This module works out the console's URL, and whether it uses HTTPS."""

import ipaddress
import re
import socket

from dicom_node.settings import Settings

URL_FILE = "console-url.txt"


def is_loopback(host: str) -> bool:
    """Tell whether a host is "localhost" or a loopback address. No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_encrypted(settings: Settings) -> bool:
    """Tell whether the console uses HTTPS, as it always does beyond loopback."""
    return not is_loopback(settings.http_host) or settings.http_certificate is not None


def console_url(settings: Settings) -> str:
    host = socket.gethostname() if settings.http_host in ("0.0.0.0", "::") else settings.http_host
    if ":" in host:
        host = f"[{host}]"
    scheme = "https" if is_encrypted(settings) else "http"
    return settings.console_url or f"{scheme}://{host}:{settings.http_port}"


def save_url(settings: Settings) -> None:
    """Save the console's URL for `scopenode users`, which does not know the flags that `serve` was given."""
    (settings.data_dir / URL_FILE).write_text(console_url(settings))


def saved_url(settings: Settings) -> str:
    """Return the URL that the settings name, or else the one that the node last saved."""
    file = settings.data_dir / URL_FILE
    return file.read_text().strip() if file.exists() and not settings.console_url else console_url(settings)


def own_path(destination: str) -> str:
    """Return where to go after a login: the given path if it is the console's own, or else the worklist."""
    return destination if re.fullmatch(r"(/[\w-]{1,64}){1,8}", destination) else "/"


def login_link(base: str, code: str) -> str:
    """Return the link that logs in with a one-time code.

    A browser sends no fragment, so the code reaches no proxy's log, and a link preview cannot spend it.
    """
    return f"{base.rstrip('/')}/welcome#{code}"
