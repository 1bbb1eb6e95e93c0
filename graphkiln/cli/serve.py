"""`graphkiln serve`."""

import logging
import signal
import sys
from typing import Annotated

import typer

from graphkiln.cli.arguments import open_farm
from graphkiln.cli.output import out, print_note
from graphkiln.runtime.errors import RequestError

_SHORTEST_TOKEN = 8


def serve(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8700,
    token: Annotated[
        str | None, typer.Option(envvar="GRAPHKILN_TOKEN", help="The password to ask for.")
    ] = None,
) -> None:
    """Serve a read-only dashboard of the farm, with JSON and Prometheus metrics."""
    from waitress.server import create_server

    from graphkiln.dashboard.access import is_loopback
    from graphkiln.dashboard.app import create_app

    how = "Make one: export GRAPHKILN_TOKEN=$(openssl rand -hex 24)"
    if token is None and not is_loopback(host):
        raise RequestError(
            f"Listening on {host} would show the farm to others without a token.", how
        )
    if token is not None and len(token) < _SHORTEST_TOKEN:
        raise RequestError(f"The token has fewer than {_SHORTEST_TOKEN} characters.", how)
    with open_farm() as farm:
        if not farm.is_shared:
            print_note("GRAPHKILN_BROKER is not set, so this shows this machine's own batches.")
        address = "127.0.0.1" if host == "localhost" else host
        try:
            server = create_server(create_app(farm, token), host=address, port=port, ident="")
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or str(error).rstrip(".")
            raise RequestError(
                f"Cannot listen on {host}, port {port}: {reason}.",
                hint="Choose another --host or --port.",
            ) from None
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Waitress stops cleanly on that.
        shown = f"[{host}]" if ":" in host else host
        out.print(f"Serving on http://{shown}:{getattr(server, 'effective_port', port)}/")
        server.run()
