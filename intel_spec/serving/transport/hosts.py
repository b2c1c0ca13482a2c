"""Keeps web pages from reaching a server that has no key, under a name of their own.

A page may point its own name at this machine. The browser then takes the server for the page's
origin, and checks nothing. Only the Host header still tells (DNS rebinding).
"""

import ipaddress
import re

from starlette.datastructures import Headers

from intel_spec.serving.transport.errors import ApiError
from intel_spec.serving.transport.options import ServerOptions


def check_host(headers: Headers, options: ServerOptions) -> None:
    """Off the loopback, programs may know it by any name. Browsers send an Origin with a POST."""
    may_be_a_page = "origin" in headers and headers["origin"] not in options.cors_origins
    if options.api_key or not (options.is_on_loopback or may_be_a_page):
        return
    name = _name_in(headers.get("host", "localhost"))
    if not (_is_beyond_dns(name) or name in map(_name_in, (options.host, *options.allowed_hosts))):
        raise ApiError(
            403,
            f"This server has no API key, and so does not answer as {name[:80]!r}. Reach it by its "
            "address, or start it with that name as --allowed-host, or with a key.",
            code="host_not_allowed",
        )


def _name_in(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]").removesuffix(".").lower()


def _is_beyond_dns(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return True
