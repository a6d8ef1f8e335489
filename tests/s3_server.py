"""A real S3 server, SeaweedFS, on loopback, and a proxy in front of it that can misbehave."""

import contextlib
import http.client
import http.server
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import threading
import time
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

LOOPBACK = "127.0.0.1"
BUCKET = "bucket"
KEY, SECRET = "dummy-key", "dummy-secret"

ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": LOOPBACK,
}
"""Keeps a client from looking for settings or keys anywhere but in its options."""


def options_for(port, host=LOOPBACK, **config):
    options = {"endpoint_url": f"http://{host}:{port}", "key": KEY, "secret": SECRET}
    return options | {"client_kwargs": {"region_name": "us-east-1"}, "config_kwargs": config}


def free_ports(count):
    """From below the range in which the system hands them out, so that they stay free."""
    ports = []
    for port in random.SystemRandom().sample(range(20000, 32000), 1000):
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port)):
            ports.append(port)
        if len(ports) == count:
            break
    return ports


class Server:
    """``weed server`` with one bucket. `stop` and `start` keep its data and its ports.

    ``host`` is for a network namespace of the caller's own, where it is the address to listen on.
    """

    def __init__(self, directory, host=LOOPBACK):
        self._host = host
        self._directory = directory = Path(directory)
        identity = {
            "name": "tests",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [
            f"{part}.port{kind}"
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        self.certificate = None
        if shutil.which("openssl"):
            request = "req -x509 -newkey rsa:2048 -nodes -days 2 -keyout key.pem -out cert.pem"
            subject = f"-subj /CN={LOOPBACK} -addext subjectAltName=IP:{LOOPBACK}"
            command = f"openssl {request} {subject}".split()
            subprocess.run(command, cwd=directory, check=True, capture_output=True)
            self.certificate = str(directory / "cert.pem")
            names.append("s3.port.https")
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self._ports["s3.port"]
        self.https_port = self._ports.get("s3.port.https")
        self.options = options_for(self.port, host)
        self.process = None

    def start(self):
        import s3fs

        flags = self._ports | {
            "dir": ".",
            "ip": self._host,
            "ip.bind": self._host,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 4096,
            "volume.max": 64,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        if self.certificate:
            flags |= {"s3.cert.file": "cert.pem", "s3.key.file": "key.pem"}
        log = self._directory / "log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                [shutil.which("weed"), "-logtostderr", "server"]
                + [f"-{name}={value}" for name, value in flags.items()],
                cwd=self._directory,
                # By default it adds seven volumes at a time, and writes wait 15 s for the second.
                env={"HOME": str(self._directory), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
                stdout=output,
                stderr=output,
            )
        self.fs = s3fs.S3FileSystem(**self.options, use_listings_cache=False)
        deadline = time.monotonic() + 120
        while True:
            try:
                socket.create_connection((self._host, self.port)).close()
                with contextlib.suppress(FileExistsError):
                    self.fs.call_s3("create_bucket", Bucket=BUCKET)
                # Large enough to need a volume, which is the last part to be ready.
                self.fs.pipe_file(f"{BUCKET}/ready", bytes(1 << 16))
                return self
            except OSError as error:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.stop()
                    raise RuntimeError(f"weed did not start:\n{log.read_text()[-3000:]}") from error
                time.sleep(0.1)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        for name, port in self._ports.items():
            # No flag moves these.
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(True)

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def keys(self, url):
        return sorted(key.rpartition("/")[2] for key in self.fs.find(url))

    def uploads(self, url):
        """The multipart uploads below a URL that are neither finished nor aborted."""
        prefix = url.removeprefix(f"s3://{BUCKET}/")
        listed = self.fs.call_s3("list_multipart_uploads", Bucket=BUCKET)
        return [it["Key"] for it in listed.get("Uploads", []) if it["Key"].startswith(prefix)]


@dataclass
class Request:
    kind: str
    name: str
    """The last part of the key."""
    headers: dict
    nbytes: int
    """Of its body."""
    reply_bytes: int = 0


def _kind(method, query):
    if "uploadId" in query:
        return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[method]
    if "uploads" in query:
        return "begin" if method == "POST" else "list uploads"
    if "list-type" in query:
        return "list"
    return "delete many" if "delete" in query else method.lower()


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests to the server and records them.

    ``hook(request)`` runs first. It may wait, and may return a fault:

    * a status and an error code, to reply with in the server's place;
    * ``"drop"``, to close the connection instead;
    * ``"lose"``, to close it once the server has acted;
    * ``"cut"`` or ``"stall"``, to close it or fall silent halfway through the reply;
    * a number, to send the reply in so many steps, a tenth of a second apart.
    """

    request_queue_size = 128

    def __init__(self, server_port):
        super().__init__((LOOPBACK, 0), _Handler)
        self.upstream, self.port = server_port, self.server_address[1]
        self.options = options_for(self.port)
        self.reset()
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self, hook=lambda request: None):
        self.hook, self.requests = hook, []

    def seen(self, *kinds):
        return [request for request in self.requests if request.kind in kinds]

    def server_bind(self):
        # The base class would look up the host's name.
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def handle_error(self, request, address):
        """Clients hang up on purpose."""

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _handle(self):
        url = urllib.parse.urlsplit(self.path)
        kind = _kind(self.command, urllib.parse.parse_qs(url.query, keep_blank_values=True))
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): it for name, it in self.headers.items()}
        headers.pop("expect", None)
        self.close_connection = True
        if len(body) < length:
            return
        request = Request(kind, url.path.rpartition("/")[2], headers, len(body))
        self.server.requests.append(request)
        fault = self.server.hook(request)
        if fault == "drop":
            return
        if isinstance(fault, tuple):
            data = f"<Error><Code>{fault[1]}</Code><Message>Forced</Message></Error>".encode()
            status, fields = fault[0], [("Content-Length", len(data))]
        else:
            status, fields, data = self._forward(body, headers)
        if fault == "lose":
            return
        request.reply_bytes = len(data)
        self.send_response_only(status)
        for name, value in fields:
            self.send_header(name, value)
        self.end_headers()
        if fault in ("cut", "stall"):
            self.wfile.write(data[: len(data) // 2])
            self.server.closing.wait(60 * (fault == "stall"))
            return
        steps = fault if type(fault) is int else 1
        for step in range(steps * (self.command != "HEAD")):
            time.sleep(0.1 * (step > 0))
            self.wfile.write(data[len(data) * step // steps : len(data) * (step + 1) // steps])
        self.close_connection = False

    def _forward(self, body, headers):
        connection = http.client.HTTPConnection(LOOPBACK, self.server.upstream, timeout=60)
        with contextlib.closing(connection):
            connection.request(self.command, self.path, body or None, headers)
            reply = connection.getresponse()
            data = reply.read()
        dropped = ("connection", "transfer-encoding")
        fields = [field for field in reply.getheaders() if field[0].lower() not in dropped]
        if reply.getheader("Content-Length") is None:
            fields.append(("Content-Length", len(data)))
        return reply.status, fields, data

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _handle
