"""A web server that says which instance it is."""

import os
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer


def told(name):
    return os.environ[f"SERVICED_SCHED_{name}"]


class Hello(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{told('SERVICE')}/{told('INDEX')} on {told('HOST')}\n".encode())


ThreadingTCPServer.allow_reuse_address = True
ThreadingTCPServer((told("BIND"), int(os.environ["PORT"])), Hello).serve_forever()
