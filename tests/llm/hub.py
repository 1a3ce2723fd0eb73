"""A local server with the part of the Hugging Face Hub's API that downloads a repository."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_COMMIT = "1" * 40


def _answers(repository, folder):
    paths = (x for x in folder.rglob("*") if x.is_file())
    files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in paths}
    tree = [
        {"type": "file", "path": x, "size": len(files[x]), "oid": _tag(files[x])} for x in files
    ]
    about = {"id": repository, "sha": _COMMIT, "siblings": [{"rfilename": x} for x in files]}
    lists = {"": about, "/revision/main": about, f"/tree/{_COMMIT}": tree}
    return {f"/{repository}/resolve/{_COMMIT}/{x}": files[x] for x in files} | {
        f"/api/models/{repository}{x}": json.dumps(lists[x]).encode() for x in lists
    }


def _tag(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving(repository, folder):
    """Yields the address for `HF_ENDPOINT`."""
    answers = _answers(repository, folder)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = answers.get(self.path.partition("?")[0])
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body := body or b"")))
            self.send_header("ETag", _tag(body))
            self.send_header("X-Repo-Commit", _COMMIT)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
