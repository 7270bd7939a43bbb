"""Certificates for tests, from an authority that is made on the spot."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import trustme


class Files(NamedTuple):
    ca: Path
    cert: Path
    key: Path


def make(folder, names=("localhost", "127.0.0.1"), expired=False):
    """Write ca.pem, cert.pem and key.pem. The certificate suits a server and a client alike."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    files = Files(*(Path(folder, f"{name}.pem") for name in Files._fields))
    authority, ends = trustme.CA(), datetime.now(UTC) + timedelta(days=-1 if expired else 30)
    issued = authority.issue_cert(*names, not_after=ends)
    authority.cert_pem.write_to_path(files.ca)
    issued.cert_chain_pems[0].write_to_path(files.cert)
    issued.private_key_pem.write_to_path(files.key)
    return files
