"""Where people find the console."""

import ipaddress
import socket

from dicom_node.settings import Settings

NOTE = "console-url.txt"


def is_encrypted(settings: Settings) -> bool:
    """Always, beyond loopback."""
    try:
        is_local = ipaddress.ip_address(settings.http_host).is_loopback
    except ValueError:
        is_local = settings.http_host == "localhost"
    return not is_local or settings.http_certificate is not None


def console_url(settings: Settings) -> str:
    host = socket.gethostname() if settings.http_host in ("0.0.0.0", "::") else settings.http_host
    scheme, host = "https" if is_encrypted(settings) else "http", f"[{host}]" if ":" in host else host
    return settings.console_url or f"{scheme}://{host}:{settings.http_port}"


def note_url(settings: Settings) -> None:
    """For `scopenode users`, which does not know the flags that `serve` was given."""
    (settings.data_dir / NOTE).write_text(console_url(settings))


def noted_url(settings: Settings) -> str:
    note = settings.data_dir / NOTE
    return note.read_text().strip() if note.exists() and not settings.console_url else console_url(settings)


def login_link(base: str, code: str) -> str:
    """A browser sends no fragment, so the code reaches no proxy's log, and a link preview cannot spend it."""
    return f"{base.rstrip('/')}/welcome#{code}"
