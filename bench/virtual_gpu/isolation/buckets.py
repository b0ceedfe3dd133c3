"""Patches to the clients of S3, which boto3 and s3fs call, and of Google Cloud Storage."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from virtual_gpu.hooks.registry import patch
from virtual_gpu.isolation.network import known_to_read
from virtual_gpu.isolation.notes import tell

_WRITES = ("Put", "Delete", "Copy", "Upload", "Create", "Complete", "Abort", "Rename")
_READS = (
    "Get",
    "BatchGet",
    "List",
    "Describe",
    "Query",
    "Scan",
    "Select",
    "Assume",
    "Decrypt",
    "Converse",
    "InvokeModel",
)


@contextlib.contextmanager
def _calling(operation: str) -> Iterator[None]:
    """AWS's other services take a POST even to read a secret or assume a role."""
    before = known_to_read.set(operation.startswith(_READS))
    try:
        yield
    finally:
        known_to_read.reset(before)


def _reply_in_place_of(client: Any, operation: str) -> dict[str, Any] | None:
    if client.meta.service_model.service_name != "s3" or operation == "CreateSession":  # which reading needs too
        return None
    if not operation.startswith(_WRITES):
        return None
    tell("S3")
    tag = {"ETag": '"held-back"'}
    return tag | {"UploadId": "held-back", "CopyPartResult": tag, "ResponseMetadata": {"HTTPStatusCode": 200}}


@patch
def skip_s3_writes() -> None:
    """No version of botocore has a read-only setting."""
    client = sys.modules["botocore.client"].BaseClient
    own = client._make_api_call

    def call(self: Any, name: str, given: dict[str, Any]) -> Any:
        with _calling(name):
            return _reply_in_place_of(self, name) or own(self, name, given)

    client._make_api_call = call


@patch
def skip_async_s3_writes() -> None:
    """Every version of aiobotocore makes its calls without botocore's method."""
    client = sys.modules["aiobotocore.client"].AioBaseClient
    own = client._make_api_call

    async def call(self: Any, name: str, given: dict[str, Any]) -> Any:
        with _calling(name):
            return _reply_in_place_of(self, name) or await own(self, name, given)

    client._make_api_call = call


@patch
def skip_gcs_checksums() -> None:
    """google-cloud-storage 3 fails an upload of over 8 MiB whose reply has no checksum, as a blocked one's has not."""
    sys.modules["google.cloud.storage._media._upload"].ResumableUpload._validate_checksum = lambda *args: None
