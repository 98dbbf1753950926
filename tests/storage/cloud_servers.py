"""The parts of Cloud Storage's JSON API and of the Hugging Face Hub that their clients read with.

Both serve a folder on the loopback address, with `HttpServer`'s faults.
"""

import hashlib
import json
import re
import zlib
from urllib.parse import parse_qsl, quote, urlsplit

from tests.servers import Handler


class _JsonHandler(Handler):
    def answer_json(self, content, status=200, headers=()):
        headers = {"Content-Type": "application/json", **dict(headers)}
        self.answer(status, json.dumps(content).encode(), headers)

    def relative(self, path):
        return path.relative_to(self.server.root).as_posix()


class GcsHandler(_JsonHandler):
    """objects.get and objects.list, for the bucket "bucket". A page has two entries."""

    def serve(self, file, fault):
        query = dict(parse_qsl(urlsplit(self.path).query))
        route = re.fullmatch(r"(?:download/)?storage/v1/b/bucket/o(?:/(.+))?", self.relative(file))
        if route and not route[1]:
            return self.list_objects(query)
        if not route or not (file := self.server.root / route[1]).is_file():
            return self.answer_json({"error": {"code": 404, "message": "No such object"}}, 404)
        if query.get("alt") == "media":
            return super().serve(file, fault)
        return self.answer_json(self.resource(file))

    def resource(self, file):
        content = file.read_bytes()
        numbers = {"size": str(len(content)), "generation": str(zlib.crc32(content) + 1)}
        return {"kind": "storage#object", "bucket": "bucket", "name": self.relative(file)} | numbers

    def list_objects(self, query):
        prefix, delimiter, found = query.get("prefix", ""), query.get("delimiter"), set()
        for name in (self.relative(each) for each in self.server.root.rglob("*") if each.is_file()):
            if name.startswith(prefix):
                rest = name[len(prefix) :]
                found.add(prefix + ("".join(rest.partition(delimiter)[:2]) if delimiter else rest))
        start = int(query.get("pageToken", 0))
        names = sorted(found)[start : (end := start + min(int(query.get("maxResults", 2)), 2))]
        page = {
            "kind": "storage#objects",
            "items": [self.resource(self.server.root / n) for n in names if n[-1] != "/"],
            "prefixes": [name for name in names if name[-1] == "/"],
            "nextPageToken": str(end) if end < len(found) else None,
        }
        self.answer_json({key: value for key, value in page.items() if value})


class HubHandler(_JsonHandler):
    """The data set "owner/name". As on the Hub, a file's content is behind a redirect."""

    def do_POST(self):
        self.form = parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.do_GET()

    def serve(self, file, fault):
        path, root = self.relative(file), self.server.root
        if path.startswith("cdn/"):
            return super().serve(root / path.removeprefix("cdn/"), fault)
        route = re.fullmatch(r"(?:api/)?datasets/owner/name(?:/([\w-]+)/\w+/?(.*))?", path)
        if not route:
            return self.answer_json({"error": "no"}, 401, {"X-Error-Code": "RepoNotFound"})
        if route[1] in (None, "revision"):
            return self.answer_json({"id": "owner/name"})
        if route[1] == "paths-info":
            asked = [root / value for key, value in self.form if key == "paths"]
            return self.answer_json([self.entry(each) for each in asked if each.exists()])
        if route[1] == "tree" and (root / route[2]).is_dir():
            return self.answer_json(list(map(self.entry, (root / route[2]).iterdir())))
        if route[1] == "resolve" and (root / route[2]).is_file():
            return self.answer(302, b"", {"Location": f"{self.server.url}/cdn/{quote(route[2])}"})
        return self.answer_json({"error": "no"}, 404, {"X-Error-Code": "EntryNotFound"})

    def entry(self, file):
        content = file.read_bytes() if file.is_file() else b""
        kind, oid = "file" if file.is_file() else "directory", hashlib.sha1(content).hexdigest()
        return {"type": kind, "path": self.relative(file), "size": len(content), "oid": oid}
