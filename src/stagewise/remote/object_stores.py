"""S3, Google Cloud Storage and Azure Blob Storage as a bucket, through obstore."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import boto3
import botocore.session
import obstore
from botocore.credentials import RefreshableCredentials
from botocore.exceptions import BotoCoreError, ClientError
from obstore import exceptions
from obstore.auth.boto3 import Boto3CredentialProvider
from obstore.store import from_url

from stagewise import secret_values
from stagewise.remote.buckets import Listed, Refused, RemoteError

# The callers wait out an outage, and say so. The library only bridges a hiccup.
_RETRIES: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=10)}
_TIMEOUTS = {"connect_timeout": "10s", "read_timeout": "30s", "timeout": "900s"}
_KEYS_ARE_CACHED_FOR = timedelta(minutes=10)
_LARGE_BYTES = 1 << 16  # on a slow line, the answer to a larger upload may rightly take longer than `read_timeout`
_STATUS = re.compile(r"status code:? (\d{3})")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_PASSING = ("408", "409", "429")


def _s3_options() -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options of the store and of its HTTP client, as the AWS command line finds them.

    obstore reads no ~/.aws/.
    """
    settings = botocore.session.get_session()
    session = boto3.Session(botocore_session=settings)
    options: dict[str, Any] = {"region": os.environ.get("AWS_REGION") or session.region_name or "us-east-1"}
    credentials = session.get_credentials()
    if credentials is None:  # a public bucket can still be read
        options["skip_signature"] = True
    else:
        # Only a new session reads the keys that a login tool has renewed in their file.
        source = session if isinstance(credentials, RefreshableCredentials) else None
        options["credential_provider"] = lambda: Boto3CredentialProvider(source, ttl=_KEYS_ARE_CACHED_FOR)()
    endpoint = session.client("s3", region_name=options["region"]).meta.endpoint_url
    if not endpoint.endswith(".amazonaws.com"):
        options["endpoint"] = endpoint
    client: dict[str, Any] = {"allow_http": endpoint.startswith("http:")}
    if bundle := settings.get_config_variable("ca_bundle"):
        client["root_certificate"] = Path(bundle).expanduser().read_bytes()
    return options, client


class ObjectBucket:
    """See `Bucket`."""

    def __init__(self, address: str) -> None:
        try:
            options, of_provider = _s3_options() if address.startswith("s3:") else ({}, {})
            client: Any = {**_TIMEOUTS, **of_provider}
            self.store = from_url(address, client_options=client, retry_config=_RETRIES, **options)
            client["read_timeout"] = client["timeout"]
            self.store_for_uploads = from_url(address, client_options=client, retry_config=_RETRIES, **options)
        except (BotoCoreError, ClientError, exceptions.BaseError, OSError, ValueError) as error:
            raise Refused(_cause(error)) from None
        self.is_anonymous = "skip_signature" in options

    @contextmanager
    def _request(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, BotoCoreError, ClientError) as error:
            status = _STATUS.search(str(error))
            is_refused = isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError)
            is_refused |= isinstance(error, FileNotFoundError) or "redirect" in str(error).lower()
            if is_refused or (status and status[1].startswith("4") and status[1] not in _PASSING):
                raise Refused(_cause(error) + ", and no credentials were found" * self.is_anonymous) from None
            raise RemoteError(_cause(error)) from None

    def get(self, key: str, limit: int) -> list[bytes]:
        with self._request(), suppress(FileNotFoundError):
            response = obstore.get(self.store, key)
            if response.meta["size"] <= limit:
                return list(response.stream(min_chunk_size=1))  # joining the blocks would cost a fifth of the speed
        return []

    def put(self, key: str, data: bytes) -> None:
        with self._request():
            obstore.put(
                self.store_for_uploads if len(data) > _LARGE_BYTES else self.store, key, data, use_multipart=False
            )

    def create(self, key: str, data: bytes) -> bool:
        with self._request(), suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError):
            obstore.put(self.store, key, data, mode="create")
            return True
        return False

    def under(self, prefix: str) -> list[Listed]:
        with self._request():
            found = obstore.list(self.store, prefix).collect()
        return [Listed(one["path"], one["size"], one["last_modified"].timestamp()) for one in found]

    def delete(self, keys: Sequence[str]) -> None:
        with self._request():
            try:
                obstore.delete(self.store, keys)
            except FileNotFoundError:  # Azure and Google stop at a missing object
                for key in keys:
                    with suppress(FileNotFoundError):
                        obstore.delete(self.store, key)


def _cause(error: Exception) -> str:
    """Return the server's error code, or else the first line of the library's message."""
    if code := _CODE.search(str(error)):
        return f"it answers {code[1]}"
    if "InvalidCertificate" in str(error):  # only the details say so
        return "its TLS certificate is not trusted"
    return secret_values.hide(str(error).strip().partition("\n")[0]).rstrip(".")
