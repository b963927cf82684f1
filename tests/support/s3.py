"""An S3 server on loopback: MinIO, or where that cannot be had, moto's stand-in."""

import os
import secrets
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import boto3
import httpx

from tests.support.processes import end_tree, free_port, wait_for


def minio_path():
    installed = Path(__file__).parents[2] / ".tools" / "minio" / "bin"
    return shutil.which("minio") or shutil.which("minio", path=installed)


class S3Server:
    def __init__(self, folder, host="127.0.0.1"):
        self.folder, self.host, self.port = Path(folder), host, free_port()
        self.endpoint = f"http://{host}:{self.port}"
        self.is_minio = minio_path() is not None
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "orch-test",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        if not self.is_minio:
            assert not os.environ.get("CI"), "CI needs MinIO: run `make minio`"
            warnings.warn("MinIO was not found, so moto's server stands in for it", stacklevel=1)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        if self.is_minio:
            command = [minio_path(), "server", self.folder / "data", "--quiet"]
            command += ["--certs-dir", self.folder / "certs"]
            command += ["--address", f"{self.host}:{self.port}"]
            command += ["--console-address", f"127.0.0.1:{free_port()}"]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", self.host, "-p", str(self.port)]
        settings = {
            "MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        self.process = subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_for(self._is_ready, "the S3 server")

    def stop(self):
        end_tree(self.process)

    def client(self):
        return boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            region_name=self.env["AWS_DEFAULT_REGION"],
        )

    def new_store(self):
        """The URL of an empty bucket."""
        bucket = f"orch-{secrets.token_hex(4)}"
        self.client().create_bucket(Bucket=bucket)
        return f"s3://{bucket}"

    def _is_ready(self):
        path = "/minio/health/cluster" if self.is_minio else "/"
        try:
            return httpx.get(self.endpoint + path, trust_env=False).is_success
        except httpx.HTTPError:
            return False
