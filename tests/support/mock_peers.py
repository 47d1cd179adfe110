"""Peers on loopback that answer as a test tells them to, for the habits of products that Debian lacks."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from pynetdicom import AllStoragePresentationContexts, build_context

from dicom_node.network.clients.association import CONNECTION_HANDLER, application_entity
from dicom_node.network.clients.dimse import FIND, VERIFICATION
from dicom_node.network.commitment import PUSH_MODEL


@contextmanager
def dimse_peer(*handlers, port=0):
    """Yields the port of an SCP with these handlers of pynetdicom's."""
    entity = application_entity("PACS")
    services = map(build_context, [FIND, VERIFICATION, PUSH_MODEL])
    entity.supported_contexts = [*AllStoragePresentationContexts, *services]
    server = entity.start_server(
        ("127.0.0.1", port), block=False, evt_handlers=[CONNECTION_HANDLER, *handlers]
    )
    try:
        yield server.server_address[1]
    finally:
        entity.shutdown()


@contextmanager
def web_peer(answer):
    """Yields the URL of a server. `answer` turns a request into a status and what to send as JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            query = dict(parse_qsl(urlsplit(self.path).query))
            status, content = answer(
                SimpleNamespace(target=self.path, query=query, headers=self.headers, body=body)
            )
            self.send_response(status)
            self.send_header("Content-Type", "application/dicom+json")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode() if content else b"")

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
