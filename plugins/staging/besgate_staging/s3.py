"""S3: `s3://BUCKET/KEY?endpoint=URL&region=NAME`. A prefix is a directory."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import parse_qsl

import boto3
import botocore.session
from boto3.exceptions import S3UploadFailedError
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from besgate.hookspecs import IsDirectory, NoSuchFile, Remote, StagingSession, TransferError

_PIECE = 1024 * 1024
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_BROKEN = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
)


@contextlib.contextmanager
def _in_words() -> Iterator[None]:
    try:
        try:
            yield
        except S3UploadFailedError as error:
            raise error.__context__ or error from None
    except exceptions.ClientError as error:
        status, fault = (
            error.response["ResponseMetadata"]["HTTPStatusCode"],
            error.response["Error"],
        )
        said = f"the server says {fault.get('Code')}: {fault.get('Message')}"
        if status == 404:
            raise NoSuchFile(said) from None
        wait = error.response["ResponseMetadata"]["HTTPHeaders"].get("retry-after", "")
        seconds = float(wait) if wait.isdecimal() else 0
        raise TransferError(said, transient=status in _TRANSIENT, retry_after=seconds) from None
    except exceptions.BotoCoreError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise TransferError("its certificate is not trusted") from None
        raise TransferError(str(error), transient=isinstance(error, _BROKEN)) from None


def connect(remote: Remote) -> StagingSession:
    with _in_words():
        return S3Session(remote)


class S3Session(StagingSession):
    def __init__(self, remote: Remote) -> None:
        options, credential = dict(parse_qsl(remote.url.query)), remote.credential
        if bool(credential.user) != bool(credential.password):
            raise TransferError("S3 needs a key's id as the user, and its secret as the password")
        config = Config(
            # Never the machine's own role, nor anything else that the job did not bring.
            signature_version="s3v4" if credential.user else UNSIGNED,
            connect_timeout=remote.timeout,
            read_timeout=remote.timeout,
            retries={"total_max_attempts": 1},
            # Otherwise a body is framed as aws-chunked, which other stores refuse, or keep.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            ignore_configured_endpoint_urls=True,
        )
        self._bucket = remote.url.netloc  # whose case counts
        self._s3 = boto3.Session(botocore_session=botocore.session.Session()).client(
            "s3",
            region_name=options.get("region", "us-east-1"),
            endpoint_url=options.get("endpoint"),
            aws_access_key_id=credential.user,
            aws_secret_access_key=credential.password,
            aws_session_token=credential.token,
            verify=str(remote.ca) if remote.ca and "endpoint" in options else None,
            config=config,
        )

    def _key(self, path: str) -> str:
        return self.decoded(path.removeprefix("/"))

    def fetch(self, path: str, into: Path) -> None:
        try:
            with _in_words():
                body = self._s3.get_object(Bucket=self._bucket, Key=self._key(path))["Body"]
                with into.open("wb") as file:
                    shutil.copyfileobj(body, file, _PIECE)
        except NoSuchFile:
            if next(self._under(path), None) is not None:
                raise IsDirectory from None
            raise

    def put(self, file: Path, path: str) -> None:
        with _in_words():
            few = TransferConfig(max_concurrency=4)
            self._s3.upload_file(str(file), self._bucket, self._key(path), Config=few)

    def exists(self, path: str) -> bool:
        try:
            with _in_words():
                self._s3.head_object(Bucket=self._bucket, Key=self._key(path))
        except NoSuchFile:
            return False
        return True

    def names(self, path: str) -> list[str]:
        if not (found := list(self._under(path))):
            raise NoSuchFile("the bucket has nothing with that prefix")
        return [name for name in found if name]  # a directory's own marker has none

    def _under(self, path: str) -> Iterator[str]:
        prefix = f"{self._key(path).removesuffix('/')}/".lstrip("/")
        lister = self._s3.get_paginator("list_objects_v2")
        with _in_words():
            for page in lister.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
                files = (entry["Key"] for entry in page.get("Contents", ()))
                folders = (entry["Prefix"][:-1] for entry in page.get("CommonPrefixes", ()))
                yield from (name.removeprefix(prefix) for name in (*files, *folders))

    def close(self) -> None:
        self._s3.close()
