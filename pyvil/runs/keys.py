"""The secret that turns a patient's id into a pseudonym. It stays with the user, not in a run."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from pyvil.errors import PyvilError, warn
from pyvil.files import create_secret

_OWN, _KEY_BYTES = "own.key", 32
#: Serves this process alone, where no key can be kept.
_PASSING = secrets.token_bytes(_KEY_BYTES)


def key_folder() -> Path:
    """``$PYVIL_KEYS``, or else ``keys`` in the platform's folder for pyvil's settings."""
    usual = platformdirs.user_config_path("pyvil") / "keys"
    return Path(os.environ.get("PYVIL_KEYS") or usual).expanduser()


def export_key(path: str | os.PathLike[str]) -> Path:
    """Write this user's key to a new file, for :func:`import_key` on another machine."""
    if Path(path).exists():
        raise PyvilError(f"{path} exists. Write the key to a new file.")
    if _own_key() == _PASSING:
        raise PyvilError(f"there is no key in {key_folder()} to export")
    create_secret(Path(path), _own_key().hex().encode())
    return Path(path)


def import_key(path: str | os.PathLike[str]) -> Path:
    """Let runs that were made under this key check patients here. New runs keep the user's own."""
    key = _read(Path(path))
    copy = key_folder() / f"{_hashed(b'', key, 4).hex()}.key"
    create_secret(copy, key.hex().encode())
    return copy


@dataclass(frozen=True, repr=False)
class Pseudonyms:
    """Gives each id a pseudonym that nobody can make, or test, without the key.

    The salt makes a patient's pseudonyms differ between runs on different data. A run stores it
    :attr:`sealed` under the key, which also shows which of a user's keys is the right one.
    """

    key: bytes
    salt: bytes

    @classmethod
    def new(cls, salt: str) -> "Pseudonyms":
        """Under the user's own key, which is made on first use."""
        return cls(_own_key(), salt.encode())

    @classmethod
    def opened(cls, sealed: str) -> "Pseudonyms | None":
        """``None`` if the user does not have the key."""
        check, masked = map(bytes.fromhex, sealed.split("-"))
        for key in _keys():
            if (found := cls(key, _masked(masked, key, check))).sealed == sealed:
                return found
        return None

    @property
    def sealed(self) -> str:
        check = _hashed(self.key, b"salt" + self.salt, 12)
        return f"{check.hex()}-{_masked(self.salt, self.key, check).hex()}"

    def of(self, patient: str) -> str:
        return self.of_salted(_hashed(self.salt, patient.encode(errors="surrogateescape"), 10))

    def of_salted(self, digest: bytes) -> str:
        """From the digest of an id under the salt alone."""
        return _hashed(self.key, digest, 10).hex()


def _hashed(key: bytes, content: bytes, size: int) -> bytes:
    return hashlib.blake2b(content, key=key, digest_size=size).digest()


def _masked(content: bytes, key: bytes, nonce: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(content, _hashed(key, b"mask" + nonce, 64)))


def _own_key() -> bytes:
    if not (path := key_folder() / _OWN).exists():
        try:
            create_secret(path, secrets.token_hex(_KEY_BYTES).encode())
        except OSError as error:
            warn(
                f"cannot keep a key in {path.parent} ({error.strerror}), so a run that is saved "
                "here can never check its patients. Set PYVIL_KEYS to a folder that lasts."
            )
            return _PASSING
    return _read(path)


def _keys() -> Iterator[bytes]:
    for path in sorted(key_folder().glob("*.key")):
        with suppress(PyvilError):  # A damaged file opens nothing, and spoils no other.
            yield _read(path)
    yield _PASSING


def _read(path: Path) -> bytes:
    with suppress(OSError, ValueError):
        if len(key := bytes.fromhex(path.read_text())) == _KEY_BYTES:
            return key
    raise PyvilError(f"{path} is no key of pyvil's. Restore it from `pyvil key --export`.")
