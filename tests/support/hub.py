"""A small hub on the loopback, for the real huggingface_hub client."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class LocalHub(ThreadingHTTPServer):
    """Serves folders as repositories. `refuses(kind, name)` may give a request a status."""

    def __init__(self, repositories, patch, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.commit = repositories, None
        self.listed, self.fetched, self.tokens = [], [], set()
        self.ranges, self.serves_ranges, self.lists_sizes = [], True, True
        self.refuses = lambda kind, name: None
        self.address = f"http://127.0.0.1:{self.server_port}"
        template = self.address + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "ENDPOINT", self.address)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def commit_of(self, repository):
        return self.commit or hashlib.sha1(str(self.repositories[repository]).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).strip("/").split("/")
        is_listing = parts[:2] == ["api", "models"]
        repository = "/".join(parts[2:4] if is_listing else parts[:2])
        if not (folder := hub.repositories.get(repository)):
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        hub.tokens.add(self.headers["Authorization"])
        name, commit = "/".join(parts[4:]), hub.commit_of(repository)
        is_tree = is_listing and parts[4:5] == ["tree"]
        if is_listing and not is_tree:
            hub.listed.append("/".join([repository, *parts[5:]]))
        if status := hub.refuses(*(("listing", repository) if is_listing else ("file", name))):
            return self._answer(status, {"X-Error-Code": "GatedRepo"} if status == 403 else {})
        if is_listing:
            files = [
                {"rfilename": file.relative_to(folder).as_posix(), "size": file.stat().st_size}
                for file in folder.rglob("*")
                if file.is_file()
            ]
            if is_tree:
                entries = [
                    {"type": "file", "path": each["rfilename"], "size": each["size"], "oid": commit}
                    for each in files
                ]
                return self._answer(200, {}, json.dumps(entries).encode())
            if not hub.lists_sizes:
                files = [{"rfilename": each["rfilename"]} for each in files]
            listing = {"id": repository, "sha": commit, "siblings": files}
            return self._answer(200, {}, json.dumps(listing).encode())
        if parts[3] != commit or not (folder / name).is_file():
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = (folder / name).read_bytes()
        if (asked := self.headers["Range"]) and hub.serves_ranges:
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            hub.ranges.append((name, len(part := data[first : last + 1])))
            return self._answer(206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, part)
        if self.command == "GET" and not asked:
            hub.fetched.append(name)
        tag = hashlib.sha256(data + commit.encode()).hexdigest()
        return self._answer(200, {"ETag": f'"{tag}"', "X-Repo-Commit": commit}, data)

    do_HEAD = do_GET

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # a client may not want the body
                self.wfile.write(body)

    def log_message(self, *_):
        pass
