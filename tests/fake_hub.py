"""A loopback server that speaks as much of the hub's protocol as the real client needs here.

Large files go through Git LFS, in one part or in several. Xet uploads are accepted, and their contents dropped.
"""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

WRITER, READER = "hf_writerSecretToken123", "hf_readerSecretToken456"
PART = 40_000  # bytes; a larger file is uploaded in parts


class Refusal(Exception):
    def __init__(self, status, code="", message=None, headers=None, body=None):
        self.status, self.message, self.body = status, message, body
        self.headers = {"X-Error-Code": code, **({"X-Error-Message": message} if message else {}), **(headers or {})}


def rate_limit(seconds):
    policy = '"fixed window";"api";q=1000;w=300'
    return Refusal(429, headers={"RateLimit": f'"api";r=0;t={seconds}', "RateLimit-Policy": policy})


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    lists_sizes: bool = True  # some mirrors do not
    heads: dict = field(default_factory=dict)  # branch -> commit
    commits: dict = field(default_factory=dict)  # commit -> {path: bytes}

    def commit(self, branch, files):
        self.heads[branch] = sha = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[sha] = files
        return sha

    def resolve(self, revision):
        if (sha := self.heads.get(revision, revision)) not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.repos, self.objects, self.parts, self.log = {}, {}, {}, []
        self.slept = []  # by the client, where the tests record it
        self.fault = lambda request: None  # may return a status or a Refusal to fail with

    def add(self, name, files, **settings):
        self.repos[name] = Repo(**settings)
        self.repos[name].commit("main", files)
        return self.repos[name]

    def handle_error(self, request, address):
        """A client may hang up in the middle of a reply."""


NAME = r"([^/]+/[^/]+?)"
ROUTES = {
    "GET /api/whoami-v2": "whoami",
    "POST /api/repos/create": "create",
    "POST /api/validate-yaml": "validate",
    rf"GET /api/models/{NAME}/auth-check/write": "may_write",
    rf"GET /api/models/{NAME}/refs": "refs",
    rf"GET /api/models/{NAME}/tree/([^/]+)": "tree",
    rf"GET /api/models/{NAME}(?:/revision/([^/]+))?": "info",
    rf"POST /api/models/{NAME}/branch/([^/]+)": "branch",
    rf"POST /api/models/{NAME}/preupload/([^/]+)": "preupload",
    rf"POST /api/models/{NAME}/commit/([^/]+)": "commit",
    rf"POST /{NAME}\.git/info/lfs/objects/batch": "batch",
    rf"GET /api/models/{NAME}/xet-write-token/.+": "xet_token",
    r"POST (?:/v1)?/xorbs/.+": "xorb",
    r"POST (?:/v1)?/shards": "xet_shard",
    rf"GET /api/datasets/{NAME}/tree/([^/]+)(?:/(.+))?": "data_tree",
    rf"GET /api/datasets/{NAME}(?:/revision/([^/]+))?": "data_set",
    rf"POST /api/datasets/{NAME}/paths-info/([^/]+)": "data_paths",
    rf"(?:GET|HEAD) /datasets/{NAME}/resolve/([^/]+)/(.+)": "data_file",
    r"PUT /store/(\w+)/(\d+)": "store",
    r"POST /store/(\w+)": "complete",
    rf"(?:GET|HEAD) /{NAME}/resolve/([^/]+)/(.+)": "download",
}


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        request = f"{self.command} {urlsplit(self.path).path}"
        self.body, self.extra = self.read_body(), {}
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.log.append(request)
        try:
            if fault := self.server.fault(request):
                raise fault if isinstance(fault, Refusal) else Refusal(fault)
            routes = ((name, re.fullmatch(pattern, request)) for pattern, name in ROUTES.items())
            name, found = next(((name, found) for name, found in routes if found), (None, None))
            if name is None:
                raise Refusal(404)
            status, reply = 200, getattr(self, name)(*(unquote(part) for part in found.groups() if part))
        except Refusal as refusal:  # a careless server, which echoes the token
            status, reply = refusal.status, refusal.body or {"error": refusal.message or f"refused {self.token}"}
            self.extra = refusal.headers
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(content), "Content-Type": "application/json", **self.extra}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def log_message(self, *arguments):
        pass

    def repo(self, name, write=False):
        if name not in self.server.repos:
            raise Refusal(404, "RepoNotFound")
        if write and (self.token != WRITER or not name.startswith("me/")):
            raise Refusal(403)
        return self.server.repos[name]

    def whoami(self):
        if self.token not in (WRITER, READER):
            raise Refusal(401)
        return {
            "name": "me",
            "orgs": [],
            "auth": {"accessToken": {"role": "write" if self.token == WRITER else "read"}},
        }

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        if name not in self.server.repos:
            self.server.add(
                name, {".gitattributes": b""}, private=asked.get("private") or asked.get("visibility") == "private"
            )
        return {"url": f"{self.server.url}/{name}"}

    def validate(self):
        self.whoami()
        if "license: nonsense" in json.loads(self.body)["content"]:
            raise Refusal(400)
        return {}

    def may_write(self, name):
        return self.repo(name, write=True) and {}

    def refs(self, name):
        return {"branches": [{"name": branch, "targetCommit": sha} for branch, sha in self.repo(name).heads.items()]}

    def tree(self, name, revision):
        return [
            {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha256(content).hexdigest()}
            for path, content in self.repo(name).files(revision).items()
        ]

    def info(self, name, revision="main"):
        repo = self.repo(name)
        siblings = [{"rfilename": path, "size": len(content)} for path, content in repo.files(revision).items()]
        siblings = siblings if repo.lists_sizes else [{"rfilename": file["rfilename"]} for file in siblings]
        return {"id": name, "sha": repo.resolve(revision), "private": repo.private, "siblings": siblings}

    def branch(self, name, branch):
        repo = self.repo(name, write=True)
        repo.heads.setdefault(branch, repo.heads["main"])
        return {}

    def preupload(self, name, revision):
        ignored = self.repo(name, write=True).files(revision).get(".gitignore", b"").decode().split()
        modes = {
            f["path"]: "lfs" if f["path"].endswith(".safetensors") else "regular"
            for f in json.loads(self.body)["files"]
        }
        return {
            "files": [
                {"path": path, "uploadMode": mode, "shouldIgnore": any(fnmatch(path, line) for line in ignored)}
                for path, mode in modes.items()
            ]
        }

    def xet_token(self, name):
        self.repo(name, write=True)
        self.extra = {"X-Xet-Cas-Url": self.server.url, "X-Xet-Access-Token": "x", "X-Xet-Token-Expiration": 2**40}
        return {"casUrl": self.server.url, "accessToken": "x", "exp": 2**40}

    def xorb(self):
        return {"was_inserted": True}

    def xet_shard(self):
        return {"result": 1}

    def data_set(self, name, revision="main"):
        return self.info(f"datasets/{name}", revision) | {"id": name}

    def data_tree(self, name, revision, folder=""):
        files = self.tree(f"datasets/{name}", revision)
        inside = [file for file in files if file["path"].startswith(f"{folder}/".lstrip("/"))]
        if not inside:
            raise Refusal(404, "EntryNotFound")
        if "recursive=true" in self.path.lower():
            above = {file["path"].rpartition("/")[0] for file in inside} - {"", folder}
            return [*({"type": "directory", "path": path, "oid": "0"} for path in sorted(above)), *inside]
        direct = [file for file in inside if file["path"].rpartition("/")[0] == folder]
        above = {file["path"].rpartition("/")[0] for file in inside if file not in direct}
        return [*({"type": "directory", "path": path, "oid": "0"} for path in sorted(above)), *direct]

    def data_paths(self, name, revision):
        wanted = parse_qs(self.body.decode())["paths"]
        return [file for file in self.tree(f"datasets/{name}", revision) if file["path"] in wanted]

    def data_file(self, name, revision, path):
        return self.download(f"datasets/{name}", revision, path)

    def batch(self, name):
        self.repo(name, write=True)
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            url = f"{self.server.url}/store/{entry['oid']}"
            if entry["oid"] not in self.server.objects:
                parts = {str(i + 1): f"{url}/{i + 1}" for i in range(-(-entry["size"] // PART))}
                several = {"href": url, "header": {"chunk_size": str(PART), **parts}}
                entry["actions"] = {"upload": several if len(parts) > 1 else {"href": f"{url}/0"}}
        return {"objects": objects}

    def store(self, oid, part):
        self.server.parts[oid, int(part)] = self.body
        self.extra = {"ETag": part}
        return self.keep(oid, self.body) if part == "0" else {}

    def complete(self, oid):
        return self.keep(oid, b"".join(self.server.parts[oid, p["partNumber"]] for p in json.loads(self.body)["parts"]))

    def keep(self, oid, content):
        if hashlib.sha256(content).hexdigest() != oid:
            raise Refusal(422)
        self.server.objects[oid] = content
        return {}

    def commit(self, name, branch):
        repo = self.repo(name, write=True)
        files = dict(repo.files(branch))
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = (
                    self.server.objects[value["oid"]] if self.server.objects else value["oid"].encode()
                )
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        sha = repo.commit(branch, files)
        return {"commitOid": sha, "commitUrl": f"{self.server.url}/{name}/commit/{sha}"}

    def download(self, name, revision, path):
        repo = self.repo(name)
        if repo.gated:
            raise Refusal(403, "GatedRepo")
        if (content := repo.files(revision).get(path)) is None:
            raise Refusal(404, "EntryNotFound")
        self.extra = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": repo.resolve(revision)}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        return content[int(span[1]) : int(span[2]) + 1] if span else content
