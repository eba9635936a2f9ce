"""A web server that says which instance it is."""

import os
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer


def setting(name):
    return os.environ[f"SERVICED_SCHED_{name}"]


class Hello(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{setting('SERVICE')}/{setting('INDEX')} on {setting('HOST')}\n".encode())


ThreadingTCPServer.allow_reuse_address = True
ThreadingTCPServer((setting("BIND"), int(os.environ["PORT"])), Hello).serve_forever()
