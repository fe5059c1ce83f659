"""A GCS emulator on loopback for the real gcsfs and TensorStore. It can inject faults."""

import functools
import http.server
import json
import logging
import os
import re
import threading
import time
from urllib.parse import parse_qs, unquote, urlparse

from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

BUCKET = "bucket"


class Emulator(http.server.ThreadingHTTPServer):
    """`fault(method, path)` sees each request first, and may answer it with a status."""

    latency = 0.0
    request_queue_size = 128
    folders = None
    """With a hierarchical namespace, a set. Each write adds to it, and only `rmdir` takes away."""

    def __init__(self):
        self.storage, self.fault, self.turn = Storage(use_memory_fs=True), None, threading.Lock()
        self.storage._write_config_to_file = lambda: None  # It copies everything at each write.
        create_bucket(BUCKET, self.storage)
        super().__init__(("127.0.0.1", 0), functools.partial(_Handler, self.storage))
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self):
        """The clients are pointed here for everything, their search for credentials included."""
        host = f"127.0.0.1:{self.server_address[1]}"
        return {
            "STORAGE_EMULATOR_HOST": f"http://{host}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{host}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host),
        }

    def objects(self, prefix=""):
        names = [item["name"] for item in self.storage.get_file_list(BUCKET)[0]]
        return {n: self.storage.get_file(BUCKET, n) for n in names if n.startswith(prefix)}

    def put(self, name, content):
        address = self.environment()["STORAGE_EMULATOR_HOST"]
        facts = objects._make_object_resource(
            address, BUCKET, name, "text/plain", str(len(content))
        )
        self.storage.create_file(BUCKET, name, content, objects._checksums(content, facts))

    def note_folders(self):
        for name in self.storage.objects.get(BUCKET, {}) if self.folders is not None else ():
            self.folders.update(name[: at + 1] for at, x in enumerate(name) if x == "/")

    def handle_error(self, *_):
        pass  # A client that has given up has closed its connection.


class _Handler(RequestHandler):
    def _answer(self):
        path = unquote(self.path)
        time.sleep(self.server.latency)
        with self.server.turn:
            status = self.server.fault and self.server.fault(self.command, path)
            if "computeMetadata" in path or path == "/":
                status = 404
            elif path.partition("?")[0].rstrip("/").endswith(("/b", f"/b/{BUCKET}")):
                status = 403  # The usual role has rights to the objects, and none to the bucket.
            status = status or self._unmet_precondition()
            if not status:
                self.server.note_folders()
                return getattr(RequestHandler, f"do_{self.command}")(self)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps({"error": {"code": status, "message": f"injected {status}"}}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body)

    def _unmet_precondition(self):
        """The emulator itself ignores them. 0 stands for no object."""
        address = urlparse(self.path)
        query = {name: values[0] for name, values in parse_qs(address.query).items()}
        name = query.get("name") or unquote(address.path.partition("/o/")[2])
        found = self.storage.objects.get(BUCKET, {}).get(name, {"generation": "0"})
        return query.get("ifGenerationMatch", found["generation"]) != found["generation"] and 412

    def end_headers(self):
        # Google's service says which generation it has sent, and TensorStore needs to know.
        download = re.fullmatch(r".*/b/[^/]+/o/([^?]+)\?.*alt=media.*", self.path)
        found = download and self.storage.objects.get(BUCKET, {}).get(unquote(download[1]))
        if found:
            self.send_header("x-goog-generation", found["generation"])
        super().end_headers()

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = _answer


@functools.cache
def shared_emulator():
    """One for the process, since TensorStore reads its address only once."""
    emulator = Emulator()
    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)  # It logs each 404.
    os.environ.update(emulator.environment())
    return emulator
