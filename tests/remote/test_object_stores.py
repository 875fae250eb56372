"""What differs between the stores behind s3://, gs:// and az://."""

import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

import s3
from stagewise.remote.buckets import RemoteError, open_bucket

pytestmark = pytest.mark.slow


def test_a_missing_object_does_not_stop_the_deletion_of_the_others(bucket):
    from obstore.store import LocalStore

    opened = open_bucket(bucket.address, may_create=False)
    opened.store = LocalStore("objects", mkdir=True)  # it fails for a missing object, as Azure and Google do
    keys = [f"files/{number}" for number in range(50)]
    for key in [*keys[1:], "files/stays"]:
        opened.put(key, b"x")
    opened.delete(keys)
    assert [path.name for path in Path("objects/files").iterdir()] == ["stays"]


def test_a_server_with_a_private_certificate_is_trusted_as_by_the_aws_command_line(monkeypatch):
    certificates = Path("server/certs").absolute()
    certificates.mkdir(parents=True)
    new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    subprocess.run([*new, "-subj", "/CN=Lab", "-keyout", "ca.key", "-out", "ca.pem"], check=True)
    signed = ["-subj", "/CN=Store", "-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", certificates / "private.key", "-out", certificates / "public.crt"]
    subprocess.run([*new, *signed, "-addext", "basicConstraints=CA:FALSE", *files], check=True)
    (certificates.parent / "data/lab").mkdir(parents=True)
    monkeypatch.delenv("S3_TEST_PORT", raising=False)
    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
    with s3.server(certificates.parent) as port:
        for name, value in {**s3.SETTINGS, "AWS_ENDPOINT_URL": f"https://127.0.0.1:{port}"}.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(RemoteError, match="its TLS certificate is not trusted"):
            open_bucket("s3://lab", may_create=False).put("key", b"x")
        monkeypatch.setenv("AWS_CA_BUNDLE", "absent.pem")
        with pytest.raises(RemoteError, match=r"absent\.pem"):
            open_bucket("s3://lab", may_create=False)
        monkeypatch.setenv("AWS_CA_BUNDLE", "ca.pem")
        opened = open_bucket("s3://lab", may_create=False)
        opened.put("key", b"x")
        assert opened.get("key", 1) == [b"x"]


def test_keys_that_a_login_tool_has_renewed_in_their_file_are_read_again(bucket, monkeypatch):
    from stagewise.remote import object_stores

    def log_in(secret):
        Path("keys").write_text(f"[default]\naws_access_key_id = {s3.KEY}\naws_secret_access_key = {secret}\n")

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "keys")
    monkeypatch.setattr(object_stores, "_KEYS_ARE_CACHED_FOR", timedelta(0))
    log_in("one-that-has-expired")
    opened = open_bucket(bucket.address, may_create=False)
    with pytest.raises(RemoteError, match="SignatureDoesNotMatch"):
        opened.put("key", b"x")
    Path("keys").unlink()
    with pytest.raises(RemoteError):
        opened.put("key", b"x")
    log_in(s3.SECRET)
    opened.put("key", b"x")
    assert bucket.read("project/key") == b"x"
